// The table of functions.

const ROWS_AT_FIRST = 20;
const ROWS_MORE = 200;

function decodeFunction([name, symbol, address, pin, figures], rank) {
  const [weight, calls, size, copied, takenBefore, takenAfter] = figures;
  return { rank, name, symbol, address, pin, weight, calls, size, copied, takenBefore, takenAfter };
}

/** Each has a heading, a number to sort by, and a cell. */
function tableColumns({ facts, functions }) {
  const share = (row) =>
    html("span", { class: "share" }, fill(row.weight / functions[0].weight), percent(row.weight / facts.weight));
  return [
    ["Instructions", (row) => row.weight, share],
    ["Calls", (row) => row.calls, (row) => amount(row.calls)],
    ["Size", (row) => row.size, (row) => bytes(row.size)],
    ["Copy", (row) => row.copied, (row) => (row.copied ? bytes(row.copied) : "–")],
    ["Taken branches", (row) => row.takenBefore, (row) => amount(row.takenBefore)],
    ["Change", (row) => row.takenBefore - row.takenAfter, (row) => change(row.takenBefore, row.takenAfter)],
  ];
}

function showTable(report) {
  const [table, search, columns] = [byId("functions"), byId("search"), tableColumns(report)];
  let [sorted, limit] = [report.functions, ROWS_AT_FIRST];
  const row = (subject) => {
    const link = html("a", { href: `#function-${subject.rank}`, title: subject.name }, shortName(subject.name));
    const name = html("td", { class: "symbol" }, subject.pin && html("span", { class: "tag" }, subject.pin), link);
    return html(
      "tr",
      {},
      name,
      columns.map(([, , cell]) => html("td", {}, cell(subject))),
    );
  };
  const draw = () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const text = (row) => (row.searched ??= `${row.name} ${row.symbol} ${row.address} ${row.pin}`.toLowerCase());
    const found = sorted.filter((row) => words.every((word) => text(row).includes(word)));
    const which = words.length ? "that match" : "that ran or are pinned";
    table.tBodies[0].replaceChildren(...found.slice(0, limit).map(row));
    byId("shown").textContent = found.length
      ? `${exact(Math.min(limit, found.length))} of ${counted(found.length, "function")} ${which}`
      : "No function matches. Those that never ran are not listed.";
    byId("more").hidden = found.length <= limit;
  };
  const heading = ([title, key], index) => {
    const onclick = ({ target }) => {
      table.querySelector("[aria-sort]").removeAttribute("aria-sort");
      target.parentNode.setAttribute("aria-sort", "descending");
      sorted = report.functions.toSorted((one, other) => key(other) - key(one));
      draw();
    };
    return html("th", index ? {} : { "aria-sort": "descending" }, html("button", { onclick }, title));
  };
  table.tHead.append(html("tr", {}, html("th", {}, "Function"), columns.map(heading)));
  search.addEventListener("input", () => ((limit = ROWS_AT_FIRST), draw()));
  byId("more").addEventListener("click", () => ((limit += ROWS_MORE), draw()));
  draw();
}
