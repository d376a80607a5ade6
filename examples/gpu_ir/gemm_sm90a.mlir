// C = A @ B^T in f16 on Hopper, written by hand in the gpu IR: `phobos compile gemm_sm90a.mlir -o gemm.ptx`
//
// A CTA computes tiles of 128 x 256. One producer thread keeps four stages of A and B on their way by TMA, and two
// consumer warpgroups of 64 rows each multiply them by wgmma. docs/gpu-ir.md explains each op.

// Who holds what. A mode is (size, axis, stride), the axes are -2 for rows and -1 for columns, and the first mode
// varies fastest. This is wgmma's accumulator: 2 x 2 elements of each 16 x 8 block in a lane, and 16 rows in a warp.
#accumulator = #pgpu.layout<register = [(2, -1, 1), (2, -2, 8), (32, -1, 8)],
                            lane = [(4, -1, 2), (8, -2, 1)],
                            warp = [(8, -2, 16)]>
#wgmma = #pgpu.tiling<atom = "wgmma", layout = #accumulator, warp_rows = 8, warp_cols = 1, instruction_cols = 256>

// What lies where. Both operands are contiguous along k, in lines of 128 bytes.
#a_stage = #pgpu.shared<shape = [128, 64], element_bytes = 2, axis = -1, panel = 64, swizzle_bytes = 128>
#b_stage = #pgpu.shared<shape = [64, 256], element_bytes = 2, axis = -2, panel = 64, swizzle_bytes = 128>
#c_block = #pgpu.shared<shape = [16, 64], element_bytes = 2, axis = -1, panel = 64, swizzle_bytes = 128>

!a_tile = !tile.value<f16[128, 64], #a_stage>
!b_tile = !tile.value<f16[64, 256], #b_stage>
!sums = !tile.value<f32[128, 256], #accumulator>
!running_sums = !tile.value<f32[128, 256], #accumulator, future>

// Rows are whole multiples of 16 bytes, so that TMA can describe them. The entry traps if they are not.
#dense = #pgpu.tensor_class<unit_axis = 1, address_multiple = 16, stride_multiple = 16, extent_multiple = 8,
                            mappable = true>

// Shared memory: the stages from byte 0, the epilogue's blocks from 196608, and the mbarriers from 229376.
#entry = #pgpu.entry<names = ["A", "B", "C"], reads = ["A", "B"], writes = ["C"],
                     tensors = {A = #dense, B = #dense, C = #dense},
                     threads = 256, index_bits = 64, shared_bytes = 229440, dynamic_shared = true,
                     grid = [["cdiv", ["size", "C", 0], 128], ["cdiv", ["size", "C", 1], 256], 1],
                     order = #pgpu.tile_order<group = 16, clustered = true, persistent = true>>

builtin.module attributes {pgpu.version = 1, pgpu.chip = "sm_90a"} {
  func.func @gemm(%A: !tile.memory<global f16["M", "K"]>,
                  %B: !tile.memory<global f16["N", "K"]>,
                  %C: !tile.memory<global f16["M", "N"]>) attributes {pgpu.entry = #entry} {
    %operands = pgpu.pipeline #pgpu.stages<engine = "tma", stages = 4, stage_bytes = 49152,
                                           barriers_offset_bytes = 229376, multicast = true> : !pgpu.pipeline
    pgpu.init_pipelines %operands

    %start = arith.constant 0 : i64
    %tile_m = arith.constant 128 : i64
    %tile_n = arith.constant 256 : i64
    %tile_k = arith.constant 64 : i64
    %K = tile.extent K : i64

    pgpu.warp_specialize {
      // The consumers
      pgpu.role attributes {warps = 8} {
        pgpu.set_registers inc {count = 232}
        pgpu.for_each_tile {
          %zero = arith.constant 0.0 : f32
          %zeros = tile.elementwise copy %zero : !sums
          %sums = scf.for %k = %start to %K step %tile_k iter_args(%so_far = %zeros) -> (!sums) : i64 {
            %stage = pgpu.consumer_wait %operands : i32
            %a = pgpu.stage_tile %operands, %stage {offset_bytes = 0} : !a_tile
            %b = pgpu.stage_tile %operands, %stage {offset_bytes = 16384} : !b_tile
            %running = pgpu.mma #wgmma %a, %b, %so_far : !running_sums
            %finished = pgpu.mma_wait %running {pending = 0} : !sums
            pgpu.consumer_release %operands, %stage
            scf.yield %finished : !sums
          } {pgpu.no_wrap}

          pgpu.reload_thread_id
          %x = tile.context block.x : i64
          %y = tile.context block.y : i64
          %m = tile.elementwise mul %x, %tile_m : i64
          %n = tile.elementwise mul %y, %tile_n : i64
          %c = tile.elementwise convert %sums : !tile.value<f16[128, 256], #accumulator>
          pgpu.tma_store %C[%m, %n], %c {axes = array<i32: 0, 1>,
                                         staging = #pgpu.staging<buffer = #c_block, copies = 2, by_tma = true>,
                                         pgpu.buffer = #pgpu.buffer<bytes = 32768, offset_bytes = 196608>}
        }
        pgpu.tma_store_wait read
      }

      // The producer. It is a whole warpgroup only so that it has registers to give away.
      pgpu.role attributes {warps = 4} {
        pgpu.set_registers dec {count = 40}
        pgpu.elect {
          pgpu.for_each_tile {
            %x = tile.context block.x : i64
            %y = tile.context block.y : i64
            %m = tile.elementwise mul %x, %tile_m : i64
            %n = tile.elementwise mul %y, %tile_n : i64
            scf.for %k = %start to %K step %tile_k : i64 {
              %stage = pgpu.producer_acquire %operands {bytes = 49152} : i32
              %a = pgpu.stage_tile %operands, %stage {offset_bytes = 0} : !a_tile
              %b = pgpu.stage_tile %operands, %stage {offset_bytes = 16384} : !b_tile
              pgpu.tma_load %A[%m, %k], %a, %operands, %stage {axes = array<i32: 0, 1>}
              // The two CTAs of a cluster are neighbours along x, so they need the same B. Each copies half for both.
              pgpu.tma_load %B[%n, %k], %b, %operands, %stage {axes = array<i32: 1, 0>, multicast}
            } {pgpu.no_wrap}
          }
          pgpu.producer_tail %operands
        }
      }
    }
    func.return
  }
}
