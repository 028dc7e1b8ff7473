// The overview, the curves and the fields.
function fill(section, selector, children) {
  $(section).hidden = !children.length;
  $(`${section} ${selector}`).append(...children);
}

function showFacts() {
  document.title = `${report.name} · mmreplay`;
  $("#name").textContent = report.name;
  $("#path").textContent = report.steps ? report.path : `${report.path} has no steps yet.`;
  const facts = [
    ["Steps", report.steps],
    ["Episodes", report.episodes],
    ["Environments", report.envs > 1 ? report.envs : null],
    ["Mean return", report.returns?.mean],
    ["Best return", report.returns?.max],
    ["Mean length", report.lengths?.mean],
  ].filter(([, value]) => value !== null && value !== undefined);
  $("#facts").append(...facts.map(([name, value]) => make("div", {}, ...pairs([[name, number(value)]]))));
}

// The mean of each point's neighbours, which leaves the gaps out.
function smoothed(values) {
  const reach = Math.ceil(values.length / 60);
  return values.map((_, index) => {
    const near = values.slice(Math.max(0, index - reach), index + reach + 1).filter((value) => value !== null);
    return near.length ? near.reduce((sum, value) => sum + value / near.length, 0) : null;
  });
}

function showCurves() {
  const { episodes, returns, lengths } = report.curves;
  const curves = [["Return", returns], ["Length", lengths]].filter(([, values]) => values?.length);
  const cards = curves.map(() => make("div", { className: "card" }));
  $("#curves").append(...cards);
  $("#curves").hidden = !cards.length;
  curves.forEach(([title, values], i) => {
    const trend = values.length >= 30 ? [{ name: "trend", values: smoothed(values) }] : [];
    chart(cards[i], { title, xName: "episode", x: episodes, lines: [{ name: "", values, faint: trend.length }, ...trend] });
  });
}

function figuresOf(field) {
  const cells = (tag, texts) => make("tr", {}, ...texts.map((text, i) => make(tag, { className: i ? "" : "words" }, text)));
  const order = [2, 3, 0, 4, 5, 1];
  const rows = field.figures.map((row, i) => cells("td", [field.elements[i], ...order.map((at) => number(row[at]))]));
  const head = make("thead", {}, cells("th", ["", "mean", "std", "min", "1%", "99%", "max"]));
  return make("div", { className: "scroll" }, make("table", {}, head, make("tbody", {}, ...rows)));
}

function showFields() {
  const holders = report.fields.map(() => make("div"));
  fill("#fields", ".grid", report.fields.map((field, i) => make("div", { className: "card" }, holders[i], figuresOf(field))));
  const measures = ["mean", "std", "min", "max"];
  const press = choices($("#measures"), ["Mean", "Spread", "Least", "Most"], (index) => {
    report.fields.forEach(({ key, type, elements, drift }, i) => {
      const rows = drift[measures[index]];
      const lines = rows.map((values, line) => ({ name: rows.length > 1 ? elements[line] : "", values }));
      const edge = (sign) => drift.mean[0].map((mean, at) => (mean === null ? null : mean + sign * drift.std[0][at]));
      const band = index === 0 && rows.length === 1 ? [edge(1), edge(-1)] : [];
      clearCharts(holders[i]);
      chart(holders[i], { title: key, detail: type + (band.length ? ", ± std" : ""), xName: "step", x: drift.ids, lines, band, height: 140 });
    });
  });
  press(0);
}

showFacts();
fill("#findings", "ul", report.findings.map((text) => make("li", {}, text)));
showCurves();
const watch = report.players.length ? startPlayer() : null;
if (report.table.length) startTable(watch);
showFields();
fill("#meta", "dl", pairs(report.meta));
fill("#notes", "ul", report.notes.map((note) => make("li", {}, note)));
