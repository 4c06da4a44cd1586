// Helpers for the other scripts, which follow this one in a single module.
// Names come from the binary, and may be anything: they reach the page only as text nodes and attribute values.

const byId = (id) => document.getElementById(id);

/** A page for an application holds several files, and its address says which to show. */
const fileNumber = Number(/^\?file=(\d+)$/.exec(location.search)?.[1] ?? 0);
const partPrefix = fileNumber ? `file-${fileNumber}-` : "";

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

async function unpack(element) {
  const text = atob(element.textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

const exact = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const amount = (value) => (value < 1e5 ? exact(value) : compact(value));
const counted = (count, noun) => `${exact(count)} ${noun}${count === 1 ? "" : "s"}`;
const offsetName = (offset) => `+0x${offset.toString(16)}`;

function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

/** Never rounds to none or to all. */
function percent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  if (share < 1 && share > 0.999) return "99.9%";
  return `${(share * 100).toFixed(share === 0 || share === 1 ? 0 : share < 0.01 ? 2 : 1)}%`;
}

/** For a figure of which less is better. */
function change(before, after, attributes = {}) {
  const points = Math.round((after / before - 1) * 100);
  const [text, mood] =
    before === 0 && after > 0
      ? ["new", "bad"]
      : points < 0
        ? [`−${-points}%`, "good"]
        : points > 0
          ? [`+${exact(points)}%`, "bad"]
          : ["0%", "muted"];
  return html("span", attributes, html("span", { class: mood }, text));
}

/** Drops the template arguments of a long name, and then its parameters, so that the function's own name shows. */
function shortName(name) {
  const ROOM = 64;
  if (name.length <= ROOM) return name;
  let [short, depth] = ["", 0];
  for (const [token] of name.matchAll(/operator ?[<>=-]{1,3}|->|[^]/gu)) {
    if (depth > 0) depth += (token === "<") - (token === ">");
    else if (token === "<" && /\w$/.test(short)) [short, depth] = [`${short}<…>`, 1];
    else short += token;
  }
  return short.length <= ROOM ? short : short.replace(/(?<=[\w>])\((?!anonymous).+\)/, "(…)");
}

const HEAT_STEPS = 6;
const heat = (step) => `var(--heat-${Math.max(0, Math.min(HEAT_STEPS - 1, Math.floor(step)))})`;
const swatch = (colour, text) => html("span", {}, html("span", { class: "swatch", style: `--side:${colour}` }), text);
const fill = (share) => html("span", {}, html("span", { class: "fill", style: `width:${(share || 0) * 100}%` }));

/** The attributes of an element that explains itself under the pointer. */
function tipped(text) {
  const tip = byId("tip");
  return {
    onpointermove({ clientX, clientY }) {
      tip.textContent = text();
      tip.hidden = false;
      tip.style.left = `${Math.max(8, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
      tip.style.top = `${Math.min(clientY + 18, innerHeight - tip.offsetHeight - 8)}px`;
    },
    onpointerleave: () => (tip.hidden = true),
  };
}
