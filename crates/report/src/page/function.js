// One function: its blocks in the old order beside the new, as a flow graph or with their instructions.

const LINE = 18;
const BLOCK_PADDING = 6;
const GUTTER = 150;

/** Undoes the encoding of `detail.rs`. Returns the blocks and edges of each side. */
function decodeSides({ gaps, sizes, counts, order, growth, links, text }) {
  let [end, position] = [0, 0];
  const before = gaps.map((gap, id) => {
    end += gap + sizes[id];
    return { id, gap, offset: end - sizes[id], size: sizes[id], count: counts[id], lines: text?.[0][id].split("\n") };
  });
  const after = order.map((step, index) => {
    const old = before[(position += step)];
    const [shared, ...own] = text?.[1][index].split("\n") ?? [];
    const lines = text && [...old.lines.slice(0, Number(shared)), ...own];
    return { ...old, gap: 0, size: old.size + growth[index], lines, oldLines: old.lines };
  });
  const edges = (numbers) => {
    const list = [];
    for (let [index, from] = [0, 0]; index < numbers.length; index += 4) {
      const [step, reach, taken, count] = numbers.slice(index, index + 4);
      from += step;
      list.push({ from, to: from + reach, taken, count: count < 0 ? counts[from] : count });
    }
    return list;
  };
  return [before, after].map((blocks, side) => ({ blocks, edges: edges(links[side]) }));
}

async function loadSides(rank) {
  const first = (chunk) => Number(chunk.id.slice(`${partPrefix}from-`.length));
  const chunk = [...document.querySelectorAll(`script[id^=${partPrefix}from-]`)].findLast((chunk) => first(chunk) <= rank);
  const detail = chunk && (await unpack(chunk))[rank - first(chunk)];
  return detail && decodeSides(detail);
}

function destination(view, label) {
  const [kind, value] = [label[0], label.slice(1)];
  if (kind === "f") return html("a", { href: `#function-${value}` }, shortName(view.functions[value].name));
  if (kind === "n") return shortName(value);
  const block = view.byOffset.get(Number(value));
  if (!block) return html("span", { class: "muted" }, offsetName(Number(value)));
  const onclick = (event) => (event.preventDefault(), event.stopPropagation(), choose(view, block.id));
  return html("a", { href: "#", onclick }, offsetName(block.offset));
}

function instruction(view, block, line) {
  const [text, label] = line.split("\t");
  const [mnemonic, ...operands] = text.split(" ");
  return html(
    "div",
    { class: block.oldLines?.includes(line) === false ? "changed" : "" },
    html("span", { class: "mnemonic" }, mnemonic),
    operands.join(" "),
    label && [operands.length > 0 && " ", destination(view, label)],
  );
}

function blockBox(view, block, side) {
  const callee = block.lines?.map((line) => line.split("\t")[1]).find((label) => label && label[0] !== "b");
  const title = html(
    "div",
    { class: "title", title: `Ran ${counted(block.count, "time")}` },
    html("b", {}, offsetName(block.offset)),
    html("span", { class: "muted" }, bytes(block.size), !view.withText && callee && [" → ", destination(view, callee)]),
    html("b", {}, `${amount(block.count)}×`),
  );
  const colour = heat(HEAT_STEPS + 1.5 * Math.log10(block.count / view.hottest));
  const style = `top:${block.top}px;height:${block.height}px;left:${GUTTER}px;--heat:${colour}`;
  const lines = view.withText && block.lines.map((line) => instruction(view, block, line));
  return html(
    "div",
    { class: "block", style, "data-of": block.id, onclick: () => choose(view, block.id, side) },
    title,
    lines,
  );
}

/** A fall-through goes straight down. A taken branch is an arc, the wider the more blocks it passes. */
function edgePaths(view, edge, from, to) {
  const width = 0.7 + 5 * Math.sqrt(Math.min(1, edge.count / view.hottest));
  const attributes = { "stroke-width": width.toFixed(1), "data-of": `${edge.from} ${edge.to}` };
  if (!edge.taken && to.top > from.top) {
    return svg("path", { ...attributes, class: "falls", d: `M${GUTTER + 34} ${from.top + from.height}V${to.top}` });
  }
  const [start, end, tip] = [from.top + from.height - 7, to.top + 8, 4 + width];
  const bulge = GUTTER - tip - Math.min(GUTTER * 1.2, 22 + 19 * Math.log2(1 + Math.abs(to.index - from.index)));
  return [
    svg("path", { ...attributes, d: `M${GUTTER} ${start}C${bulge} ${start} ${bulge} ${end} ${GUTTER - tip} ${end}` }),
    svg("path", { class: "head", d: `M${GUTTER} ${end}l${-tip} ${-tip * 0.6}v${tip * 1.2}z` }),
  ];
}

function flow(view, side) {
  const [parts, places] = [[], new Map()];
  let top = 0;
  side.blocks.forEach((block, index) => {
    if (block.gap > 0) {
      const style = `top:${top - 4}px;left:${GUTTER + 50}px`;
      parts.push(html("div", { class: "gap", style }, `${bytes(block.gap)} that never ran`));
      top += LINE;
    }
    const placed = {
      ...block,
      index,
      top,
      height: BLOCK_PADDING + LINE * (1 + (view.withText ? block.lines.length : 0)),
    };
    if (!places.has(block.id)) places.set(block.id, placed);
    parts.push(blockBox(view, placed, side));
    top += placed.height + 9;
  });
  const drawn = side.edges.filter((edge) => places.has(edge.from) && places.has(edge.to));
  const paths = drawn.map((edge) => edgePaths(view, edge, places.get(edge.from), places.get(edge.to)));
  return html(
    "div",
    { class: "flow", style: `height:${top}px` },
    svg("svg", { width: GUTTER + 50, height: top }, paths),
    parts,
  );
}

/** Marks a block and its edges on both sides, and scrolls to it, except on the side that it was clicked on. */
function choose(view, id, clickedSide) {
  view.chosen = id;
  for (const side of view.sides) {
    side.viewport.querySelectorAll(".chosen").forEach((element) => element.classList.remove("chosen"));
    side.viewport.querySelectorAll(`[data-of~="${id}"]`).forEach((element) => element.classList.add("chosen"));
    if (side !== clickedSide) side.viewport.querySelector(".block.chosen")?.scrollIntoView({ block: "center" });
  }
}

function drawSides(view, container) {
  const column = (side, name, title, note) => {
    side.viewport = html("div", { class: "viewport", tabindex: 0 }, flow(view, side));
    const heading = html(
      "div",
      { class: "bar" },
      html("h3", {}, swatch(`var(--${name})`, title)),
      html("span", { class: "muted small" }, note),
    );
    return html("div", { class: `side ${name}` }, heading, side.viewport);
  };
  const { size, copied, takenBefore, takenAfter } = view.function;
  const newNote = [`${bytes(copied)}, ${amount(takenAfter)} taken branches `, change(takenBefore, takenAfter)];
  container.replaceChildren(
    column(view.sides[0], "before", "Old order", `${bytes(size)}, ${amount(takenBefore)} taken branches`),
    column(view.sides[1], "after", "New order", copied ? newNote : "It has no copy of its own."),
  );
  if (view.chosen !== undefined) choose(view, view.chosen);
}

function tabs(view, container) {
  const tab = (label, withText) => {
    const onclick = ({ target }) => {
      [...target.parentNode.children].forEach((tab) => tab.setAttribute("aria-pressed", tab === target));
      view.withText = withText;
      drawSides(view, container);
    };
    return html("button", { "aria-pressed": withText === view.withText, onclick }, label);
  };
  const withoutText = html("span", { class: "muted" }, "A larger --max-size would add its disassembly.");
  const hasText = view.sides[0].blocks[0].lines;
  return html(
    "div",
    { class: "tabs small" },
    hasText ? [tab("Disassembly", true), tab("Flow graph", false)] : withoutText,
  );
}

async function openFunction({ facts, functions }, rank) {
  const [dialog, subject] = [byId("function"), functions[rank]];
  const sides = rank < facts.ran && (await loadSides(rank));
  const container = html("div", { class: "sides" });
  let controls;
  if (sides) {
    const { blocks } = sides[0];
    const hottest = blocks.reduce((most, block) => Math.max(most, block.count), 1);
    const byOffset = new Map(blocks.map((block) => [block.offset, block]));
    const view = { functions, function: subject, sides, hottest, byOffset, withText: Boolean(blocks[0].lines) };
    drawSides(view, container);
    controls = tabs(view, container);
  } else {
    const why =
      rank < facts.ran ? "A larger --max-size would add its flow graph." : "The profile has no counts for its blocks.";
    container.append(html("p", { class: "viewport muted", style: "padding:20px" }, why));
  }
  const summary =
    `At ${subject.address}, with ${percent(subject.weight / facts.weight)} of the executed instructions and ` +
    `${counted(subject.calls, "call")}. ${sides ? "Arcs are taken branches; click a block to find it on both sides." : ""}`;
  const title = html("h2", { title: subject.symbol }, shortName(subject.name));
  const header = html(
    "header",
    {},
    html("div", { class: "bar" }, title, html("button", { onclick: () => dialog.close() }, "Close")),
    title.textContent !== subject.name && html("p", { class: "signature muted" }, subject.name),
    subject.pin &&
      html("p", { class: "small" }, html("span", { class: "tag" }, subject.pin), facts.pins[subject.pin].why),
    html("div", { class: "bar" }, html("p", { class: "muted small" }, summary), controls),
  );
  dialog.replaceChildren(header, container);
  byId("tip").hidden = true;
  if (!dialog.open) dialog.showModal();
  dialog.focus();
}
