// node modules.js train|test : compiles and runs many small modules, as a bundler or a test runner does.
const vm = require("vm");

let state = process.argv[2] === "train" ? 1 : 2;
const below = (limit) => (state = (state * 48271) % 2147483647) % limit;
const statements = [
  (n) => `for (const [key, value] of Object.entries(data)) total += key.length + (value?.length ?? ${n});`,
  (n) => `total += JSON.stringify(JSON.parse(JSON.stringify({ data, n: ${n} }))).length;`,
  (n) => `{ class C${n} { #x = ${n}; get x() { return this.#x; } } total += new C${n}().x; }`,
  (n) => `total += \`\${total} a${n}\`.replace(/a(\\d{1,${1 + (n % 5)}})/g, (_, d) => d + d).length;`,
  (n) => `total += [...new Set(data.list.map((x) => x % ${n + 2}))].sort((a, b) => b - a)[0];`,
];
for (let module = 0; module < 1800; module++) {
  const body = Array.from({ length: 5 + below(20) }, () => statements[below(statements.length)](below(1000)));
  const run = vm.runInThisContext(`(data) => { let total = 0; ${body.join("\n")} return total; }`);
  console.log(run({ name: `m${module}`, list: Array.from({ length: 20 }, () => below(999)) }));
}
