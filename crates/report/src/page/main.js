// The figures at the top, the pins and the profile's fit; and the start of it all.

function headline(title, before, after) {
  const most = Math.max(before, after);
  const meter = (side, value) =>
    html(
      "div",
      { class: `meter ${side}` },
      html("span", { class: "muted" }, side),
      fill(value / most),
      html("span", {}, amount(value)),
    );
  const figure = change(before, after, { class: "figure" });
  return html("div", { class: "card" }, html("h3", {}, title), figure, meter("before", before), meter("after", after));
}

function showHeadlines({ name, machine, buildId, version, fileSizes, stats }) {
  const stat = (key) => Number(stats[key]);
  document.title = `${name}: hotfold report`;
  byId("name").textContent = name;
  const size = `${bytes(fileSizes[0])}, and ${bytes(fileSizes[1])} optimized`;
  byId("facts").textContent = [machine, size, buildId && `build ${buildId.slice(0, 16)}`, `hotfold ${version}`]
    .filter(Boolean)
    .join(" · ");
  const copied = `${exact(stat("functions.moved"))} of ${counted(stat("functions.found"), "function")}`;
  const coverage = html(
    "div",
    { class: "card" },
    html("h3", {}, "Runs in the new layout"),
    html("span", { class: "figure" }, percent(stat("coverage"))),
    html("p", { class: "muted small" }, `of the executed instructions, with ${copied} copied`),
  );
  byId("headlines").append(
    headline("Taken branches", stat("taken_branches.before"), stat("taken_branches.after")),
    headline("Pages touched", stat("pages.before"), stat("pages.after")),
    headline("Cache lines touched", stat("cache_lines.before"), stat("cache_lines.after")),
    coverage,
  );
}

function plainTable(headings, rows) {
  const cell = (tag) => (content, column) => html(tag, { class: ["Why", "Result"].includes(headings[column]) ? "prose" : "" }, content);
  const body = rows.map((row) => html("tr", {}, row.map(cell("td"))));
  return html(
    "div",
    { class: "card scroll" },
    html("table", {}, html("thead", {}, html("tr", {}, headings.map(cell("th")))), html("tbody", {}, body)),
  );
}

function showApplication(rows) {
  const name = ({ name, file }) =>
    file === null ? name : file === fileNumber ? html("strong", {}, name) : html("a", { href: `?file=${file}` }, name);
  const cells = rows.map((row) => [html("div", { class: "prose" }, name(row)), percent(row.share), row.result]);
  byId("files").append(plainTable(["Where the time goes", "Share", "Result"], cells));
}

function showPins({ pins, weight }) {
  const searchFor = (reason) => () => {
    byId("search").value = reason;
    byId("search").dispatchEvent(new Event("input"));
  };
  const rows = Object.entries(pins)
    .sort(([, one], [, other]) => other.weight - one.weight || other.calls - one.calls)
    .map(([reason, pin]) => [
      html("a", { href: "#search", onclick: searchFor(reason) }, reason),
      pin.why,
      exact(pin.functions),
      bytes(pin.bytes),
      amount(pin.calls),
      percent(pin.weight / weight),
    ]);
  const note = rows.length
    ? "hotfold pins what it cannot prove safe to copy. Pinned code gets no counters, so its instructions show only in samples."
    : "Nothing was pinned: every function can be copied.";
  const table =
    rows.length > 0 && plainTable(["Reason", "Why", "Functions", "Code", "Calls into them", "Instructions"], rows);
  filled(byId("pins"), {}, [html("p", { class: "muted" }, note), table]);
}

function showStaleness({ stats }) {
  const parts = [
    ["exact", "var(--good)", "fits exactly"],
    ["inferred", "var(--fair)", "was carried over from code that has changed"],
    ["lost", "var(--bad)", "matches nothing in this build"],
  ].map(([key, colour, meaning]) => ({ share: Number(stats[`stale.${key}`]), colour, meaning }));
  const stack = parts.map(({ share, colour }) => html("span", { style: `width:${share * 100}%;--side:${colour}` }));
  const key = parts.map(({ share, colour, meaning }) => swatch(colour, `${percent(share)} ${meaning}`));
  const unmatched = [];
  for (let prefix; `${(prefix = `stale.unmatched.${unmatched.length}`)}.name` in stats;) {
    unmatched.push([
      html("div", { class: "prose" }, html("code", {}, stats[`${prefix}.name`])),
      percent(Number(stats[`${prefix}.weight`])),
    ]);
  }
  filled(byId("staleness"), {}, [
    html(
      "p",
      { class: "muted" },
      "A profile of an older build is matched to this one. These are shares of its weight.",
    ),
    html(
      "div",
      { class: "card", style: "margin-top:12px" },
      html("div", { class: "stack" }, stack),
      html("div", { class: "key" }, key),
    ),
    unmatched.length > 0 && plainTable(["The heaviest functions that were lost", "Weight"], unmatched),
  ]);
}

/** The address names the open function, so that it can be linked to, and Back returns from a callee. */
function followAddress(report) {
  const rank = /^#function-(\d+)$/.exec(location.hash)?.[1];
  if (report.functions[rank]) openFunction(report, Number(rank));
  else byId("function").close();
}

if (byId("application")) showApplication(await unpack(byId("application")));
const overview = await unpack(byId(`${partPrefix}overview`));
const report = { facts: overview.facts, functions: overview.functions.map(decodeFunction) };
const { facts } = report;
showHeadlines(facts);
showMaps(report);
byId("working-sets").append(
  workingSetCard(facts.shares, facts.lines, "cache line"),
  workingSetCard(facts.shares, facts.pages, "page"),
);
showTable(report);
showPins(facts);
showStaleness(facts);

const dialog = byId("function");
dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close());
dialog.addEventListener(
  "close",
  () => location.hash.startsWith("#function-") && !dialog.open && (location.hash = "#-"),
);
addEventListener("hashchange", () => followAddress(report));
followAddress(report);
