"use strict";
// Every string from the data reaches the page as text, through `element`.

const DATA = JSON.parse(document.getElementById("data").textContent);
const PANES = { ir: ["scheduled", "checked"], machine: ["ptx", "sass"] };
const CANVAS = { width: 256, height: 192 };
const CORNER = { rows: 16, cols: 12 };
const WEIGHTY = [/tile\.dot|mma[._]|MMA/, /fma|FMA/, /\.global|LDG|STG/, /./];
const state = { kernel: null, line: -1, ir: "scheduled", machine: "ptx" };
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function fill(id, children) {
  const all = new DocumentFragment();
  for (const child of children) all.append(child);
  byId(id).replaceChildren(all);
}

function linked(node, line) {
  if (line >= 0) node.dataset.line = line;
  return node;
}

function button(label, isChosen, act) {
  const made = element("button", isChosen ? "chosen" : "", label);
  made.onclick = act;
  return made;
}

// A hue for each warp, and shades that tell neighbouring lanes apart.
function colour(thread) {
  const lane = thread % 32;
  return `hsl(${((thread >> 5) * 137.5 + 210) % 360} 72% ${84 - (lane % 4) * 6 - ((lane >> 2) % 2) * 5}%)`;
}

function showSource() {
  const fact = (kind, label, text) => element("div", `fact ${kind}`, element("b", "", label), element("span", "", text));
  fill("source", state.kernel.lines.flatMap((line, at, lines) => {
    const text = element("div", "text", line.text);
    text.dataset.number = line.line;
    const facts = line.facts.flatMap((one) => [
      fact(one.level, one.label, one.message),
      ...(one.help ? [fact("help", "help", one.help)] : []),
    ]);
    const title = at && lines[at - 1].file === line.file ? [] : [element("div", "file", line.file)];
    return [...title, linked(element("div", "", text, ...facts), at)];
  }));
}

function showMap() {
  const { shared_map: regions, shared_bytes: total, lines } = state.kernel;
  byId("shared").hidden = !regions.length;
  fill("map", regions.map((region, at) => {
    const bar = element("div", ""), end = region.offset_bytes + region.size_bytes;
    bar.style.marginLeft = `${Math.min(99, (100 * region.offset_bytes) / total)}%`;
    bar.style.width = `${(100 * region.size_bytes) / total}%`;
    bar.style.background = colour(32 * at + 3);
    const cells = [element("div", "track", bar), element("span", "", `${region.offset_bytes} to ${end}`), region.what];
    return linked(element("div", "region", ...cells), lines.findIndex((line) => line.line === region.line));
  }));
}

function showListing(pane) {
  const { listings } = state.kernel;
  const tabs = PANES[pane].filter((name) => name in listings).map((name) =>
    button(listings[name].title, name === state[pane], () => {
      state[pane] = name;
      showListing(pane);
      mark(pane, true);
    }));
  fill(`${pane}-tabs`, [...tabs, element("small", "")]);
  fill(pane, listings[state[pane]].code.map(([line, text]) => linked(element("div", "", text), line)));
}

// Marks what belongs to the chosen line, and brings the weightiest of it into view.
function mark(id, scroll) {
  const pane = byId(id);
  for (const node of pane.querySelectorAll(".chosen")) node.classList.remove("chosen");
  const nodes = [...pane.querySelectorAll(`[data-line="${state.line}"]`)];
  for (const node of nodes) node.classList.add("chosen");
  if (id in PANES) byId(`${id}-tabs`).lastChild.textContent = `${nodes.length} from this line`;
  const best = WEIGHTY.map((kind) => nodes.find((node) => kind.test(node.textContent))).find(Boolean);
  if (!scroll || !best) return;
  if (id in PANES) pane.scrollTop = best.offsetTop - 2 * best.offsetHeight;
  else best.scrollIntoView({ block: "nearest" });
}

// The first thread and its register for each element of the last two axes.
function owners({ shape, threads, registers }) {
  const [rows, cols] = shape.slice(-2), found = new Array(rows * cols);
  threads.forEach((origin, thread) => registers.forEach((offset, register) => {
    const point = origin.map((start, axis) => start + offset[axis]), [row, col] = point.slice(-2);
    if (row < rows && col < cols && !point.slice(0, -2).some(Boolean)) found[row * cols + col] ??= { thread, register };
  }));
  return found;
}

function figure(picture) {
  const [rows, cols] = picture.shape.slice(-2), held = owners(picture);
  const tell = (row, col) => {
    const { thread, register } = held[row * cols + col];
    const who = `thread ${thread} (warp ${thread >> 5}, lane ${thread % 32})`;
    byId("owner").textContent = `[${row}, ${col}] is element ${register} of ${who}`;
  };
  const canvas = element("canvas", ""), pen = canvas.getContext("2d");
  [canvas.width, canvas.height] = [Math.min(cols, 4096), Math.min(rows, 4096)];
  const zoom = Math.min(CANVAS.width / canvas.width, CANVAS.height / canvas.height, 12);
  canvas.style.width = `${Math.max(12, canvas.width * zoom)}px`;
  canvas.style.height = `${Math.max(12, canvas.height * zoom)}px`;
  held.forEach(({ thread }, at) => {
    pen.fillStyle = colour(thread);
    pen.fillRect(at % cols, Math.floor(at / cols), 1, 1);
  });
  const along = (offset, room, size) => Math.max(0, Math.min(size - 1, Math.floor((offset / room) * size)));
  canvas.onmousemove = ({ offsetX, offsetY }) =>
    tell(along(offsetY, canvas.clientHeight, canvas.height), along(offsetX, canvas.clientWidth, canvas.width));

  const corner = element("table", "corner");
  for (let row = 0; row < Math.min(rows, CORNER.rows); row++) {
    const cells = corner.insertRow();
    for (let col = 0; col < Math.min(cols, CORNER.cols); col++) {
      const cell = cells.insertCell(), { thread } = held[row * cols + col];
      cell.textContent = thread;
      cell.style.background = colour(thread);
      cell.onmousemove = () => tell(row, col);
    }
  }
  const caption = `${picture.name}: a colour for each warp, and the threads of its top left corner`;
  return element("figure", "", element("figcaption", "", caption), canvas, corner);
}

function choose(line, from) {
  state.line = line;
  for (const id of ["source", "map", "ir", "machine"]) mark(id, id !== from);
  const pictures = state.kernel.pictures.filter((picture) => picture.place === line);
  byId("owner").textContent = pictures.length ? "point at an element" : "this line makes no tile in registers";
  fill("layouts", pictures.map(figure));
}

function open(kernel) {
  state.kernel = kernel;
  byId("heading").textContent = kernel.heading;
  const others = DATA.kernels.length > 1 ? DATA.kernels : [];
  fill("kernels", others.map((other) => button(other.name, other === kernel, () => open(other))));
  fill("summary", kernel.summary.map(([topic, text]) =>
    element("div", "", element("dt", "", topic), element("dd", "", text))));
  showSource();
  showMap();
  Object.keys(PANES).forEach(showListing);
  const tests = [
    (line) => line.line === DATA.line,
    (line) => line.facts.some((fact) => fact.topic === "product"),
    (line) => line.facts.length,
  ];
  choose(tests.map((test) => kernel.lines.findIndex(test)).find((at) => at >= 0) ?? 0);
}

document.onclick = ({ target }) => {
  const node = target.closest("[data-line]");
  if (node) choose(Number(node.dataset.line), node.parentNode.id);
};
document.onkeydown = (event) => {
  const line = state.line + { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (state.kernel.lines[line]) {
    event.preventDefault();
    choose(line);
  }
};
open(DATA.kernels.find((kernel) => kernel.lines.some((line) => line.line === DATA.line)) ?? DATA.kernels[0]);
