// The prefix sum of a long vector in one pass, by decoupled look-back, in per-thread code. And a scatter-add of rows.

fn add_below(x, d) = x + where(ctx.lane >= d, shfl<up d>(x), 0)
fn through_lanes(x) = add_below(add_below(add_below(add_below(add_below(x, 1), 2), 4), 8), 16)

// A warp has 128 neighbouring elements from `at`. Each lane gets the running sums of its own four among them.
fn running(a, b, c, d) = (a, a + b, a + b + c, a + b + c + d)
fn own_four(run) = running(elem(run, 0), elem(run, 1), elem(run, 2), elem(run, 3))
fn raised(v, by) = (v[0] + by, v[1] + by, v[2] + by, v[3] + by)
fn scanned(v) = raised(v, through_lanes(v[3]) - v[3])

// A tile's state is one word, in a cache line of its own: a count in the high half, and a sum in the low half.
// Each launch adds 2 to the count: 1 once the tile's own sum is there, and 1 once the sum of all up to its end is.
// So `State` is zeroed once, and one word needs no ordering. With ORDERED it gets one all the same.
fn publish(tile, count, total) {
  let state = count << 32 | total & 0xFFFFFFFF
  if ORDERED { store_release<scope gpu>(State[tile, :], 0, state) } else { fetch_max(State[tile, :], 0, state) }
}

fn poll(state, tile) {
  if ORDERED { state = load_acquire<scope gpu>(State[tile, :], 0) } else { state = fetch_add(State[tile, :], 0, 0) }
}

@const(THREADS = 512, CTAS = 2, ORDERED = 0)
@launch(THREADS, CTAS)
@aligned(N = 32 * THREADS)
kernel prefix_sum(X: tensor<i32>[N], State: tensor<i64>[N / (32 * THREADS), 16], Y: tensor<i32>[N]) {
  let tile = ctx.block.x
  let at = (tile * ctx.warps + ctx.warp) * 1024 + 4 * ctx.lane
  let own = (own_four(X[at :+ 4]), own_four(X[at + 128 :+ 4]), own_four(X[at + 256 :+ 4]), own_four(X[at + 384 :+ 4]),
             own_four(X[at + 512 :+ 4]), own_four(X[at + 640 :+ 4]), own_four(X[at + 768 :+ 4]), own_four(X[at + 896 :+ 4]))
  var start = 0
  if ctx.warp == 0 { start = fetch_add(State[tile, :], 0, 0) >> 32 }

  var mine = 0
  for<const> i in range(8) { mine += own[i][3] }
  var sums: tile<i32>[ctx.warps + 1]
  let of_warp = sum<over ctx.lane>(mine)
  if ctx.lane == 0 { sums[ctx.warp] = of_warp }
  barrier()
  var of_each = 0
  if ctx.lane < ctx.warps { of_each = sums[ctx.lane] }
  var carry = sum<over ctx.lane>(where(ctx.lane < ctx.warp, of_each, 0))

  // The first warp looks back at 32 tiles at a time, as far as one whose whole prefix is known.
  if ctx.warp == 0 {
    let total = sum<over ctx.lane>(of_each)
    if ctx.lane == 0 { publish(tile, start + 1, total) }
    var (other, before, is_known) = (tile - 1 - ctx.lane, 0, false)
    while !is_known {
      var state = start + 2 << 32
      if other >= 0 {
        poll(state, other)
        while state >> 32 == start { poll(state, other) }
      }
      let nearest = min<over ctx.lane>(where(state >> 32 == start + 2, ctx.lane, 32))
      before += sum<over ctx.lane>(where(ctx.lane <= nearest, state, 0))
      is_known = nearest < 32
      other -= 32
    }
    if ctx.lane == 0 {
      publish(tile, start + 2, before + total)
      sums[ctx.warps] = before
    }
  }

  // The other warps scan meanwhile.
  let parts = (scanned(own[0]), scanned(own[1]), scanned(own[2]), scanned(own[3]),
               scanned(own[4]), scanned(own[5]), scanned(own[6]), scanned(own[7]))
  barrier()
  carry += sums[ctx.warps]
  for<const> i in range(8) {
    let v = raised(parts[i], carry)
    store(Y[at + 128 * i :+ 4], v[0], v[1], v[2], v[3])
    carry = shfl<from 31>(v[3])
  }
}

@autotune(BT in [16, 8, 32], BD in [128, 256, 1024])
kernel scatter_add(Ids: tensor<i32>[T], dY: tensor<f32>[T, D], Table: tensor<f32>[V, D]) {
  let (t, d) = (ctx.block.x * BT, ctx.block.y * BD)
  atomic_add(Table[pick(Ids[t :+ BT]), d :+ BD], dY[t :+ BT, d :+ BD])
}
