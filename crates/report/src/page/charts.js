// The maps of the code, and the curves of the working set.

const MAP_COLUMNS = 96;

/** Each step of heat is a tenfold share of the executed instructions, and the last begins at 1%. */
const cellHeat = (share) => heat(Math.log10(share) + HEAT_STEPS + 1);

function regionMap({ facts, functions }, region, caption) {
  const count = Math.ceil(region.size / facts.map.cell);
  const [rows, rest] = [Math.floor(count / MAP_COLUMNS), count % MAP_COLUMNS];
  const cell = ([index, weight, rank]) => {
    const address = `0x${(BigInt(region.start) + BigInt(index * facts.map.cell)).toString(16)}`;
    const tip = () =>
      `${address}: ${percent(weight / facts.weight)} of the executed instructions\n${shortName(functions[rank].name)}`;
    const [x, y] = [index % MAP_COLUMNS, Math.floor(index / MAP_COLUMNS)];
    const square = svg("rect", { x, y, width: 1, height: 1, fill: cellHeat(weight / facts.weight) });
    return svg("a", { href: `#function-${rank}`, tabindex: -1, ...tipped(tip) }, square);
  };
  const viewBox = `0 0 ${MAP_COLUMNS} ${Math.ceil(count / MAP_COLUMNS)}`;
  return [
    html("p", { class: "muted small" }, caption),
    count > 0 &&
      svg(
        "svg",
        { class: "map", viewBox, role: "img", "aria-label": caption, "shape-rendering": "crispEdges" },
        svg("path", { class: "cold", d: `M0 0H${MAP_COLUMNS}V${rows}H${rest}v1H0z` }),
        region.cells.map(cell),
      ),
  ];
}

function showMaps(report) {
  const { cell, before, left, copied } = report.facts.map;
  const share = (region) =>
    percent(Math.min(1, region.cells.reduce((sum, cell) => sum + cell[1], 0) / report.facts.weight));
  const card = (title, ...maps) => html("div", { class: "card" }, html("h3", {}, title), maps);
  byId("map-note").textContent =
    `Addresses run like text. Each square is ${exact(cell)} bytes; click one to open its hottest function.`;
  byId("maps").append(
    card("Before", regionMap(report, before, `The code, ${bytes(before.size)}`)),
    card(
      "After",
      regionMap(report, copied, `The new code, ${bytes(copied.size)}`),
      regionMap(report, left, `The old code stays, with ${share(left)} of the executed instructions`),
    ),
  );
  const labels = ["less", "0.0001%", "0.001%", "0.01%", "0.1%", "1% or more of the executed instructions"];
  byId("map-key").append(swatch("var(--line)", "never ran"), ...labels.map((label, step) => swatch(heat(step), label)));
}

/** Up to five round numbers from zero, the last of them no less than `most`. */
function ticks(most) {
  const magnitude = 10 ** Math.max(0, Math.floor(Math.log10(most / 4)));
  const step = [1, 2, 5, 10].map((factor) => factor * magnitude).find((step) => step * 4 >= most);
  return Array.from({ length: Math.max(1, Math.ceil(most / step)) + 1 }, (_, index) => index * step);
}

function workingSetCard(shares, set, noun) {
  const [left, right, top, bottom] = [46, 510, 10, 200];
  const scale = ticks(Math.max(set.before.at(-1), set.after.at(-1)));
  const x = (index) => left + ((right - left) * index) / (shares.length - 1);
  const y = (count) => bottom - ((bottom - top) * count) / scale.at(-1);
  const label = (share) => `${Math.round(share * 1000) / 10}%`;
  const tip = (index) => () =>
    `${label(shares[index])} of the executed instructions\n` +
    `${counted(set.before[index], noun)} before, ${exact(set.after[index])} after`;
  const curve = (side) =>
    svg(
      "g",
      { class: side },
      svg("polyline", { points: set[side].map((count, index) => `${x(index)},${y(count)}`).join(" ") }),
      set[side].map((count, index) => svg("circle", { cx: x(index), cy: y(count), r: 3, ...tipped(tip(index)) })),
    );
  const gridLine = (count) => [
    svg("line", { x1: left, x2: right, y1: y(count), y2: y(count) }),
    svg("text", { x: left - 8, y: y(count) + 4, "text-anchor": "end" }, compact(count)),
  ];
  const shareLabel = (share, index) =>
    svg("text", { x: x(index), y: bottom + 20, "text-anchor": "middle" }, share < 1 ? label(share) : "all");
  const title = `${noun[0].toUpperCase()}${noun.slice(1)}s of ${exact(set.size)} bytes`;
  const key = html(
    "div",
    { class: "key", style: "margin:0" },
    swatch("var(--before)", "before"),
    swatch("var(--after)", "after"),
  );
  const chart = [scale.map(gridLine), shares.map(shareLabel), curve("before"), curve("after")];
  return html(
    "div",
    { class: "card" },
    html("div", { class: "bar" }, html("h3", {}, title), key),
    svg("svg", { class: "curve", viewBox: "0 0 530 226", role: "img", "aria-label": title }, chart),
  );
}
