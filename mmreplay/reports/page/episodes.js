// The table of episodes. A row is [number, id, environment, length, return as text, end, labels].
function startTable(watch) {
  const PAGE = 200;
  const labelsOf = (row) => row[6].map(([name, value]) => `${name}=${value}`);
  const returnOf = (row) => ({ inf: Infinity, "-inf": -Infinity })[row[4]] ?? parseFloat(row[4]);
  const columns = [
    { name: "Episode", key: (row) => row[0] },
    { name: "Id", key: (row) => row[1] },
    { name: "Env", key: (row) => row[2], hidden: report.envs < 2 },
    { name: "Length", key: (row) => row[3], cell: (row) => [number(row[3])] },
    { name: "Return", key: returnOf, cell: (row) => [row[4]], hidden: report.table[0][4] === "" },
    { name: "End", key: (row) => row[5], className: "words" },
    {
      name: "Labels",
      key: (row) => labelsOf(row).join(" "),
      cell: (row) => labelsOf(row).map((text) => make("span", { className: "label" }, text)),
      className: "words labels",
      hidden: report.table.every((row) => !row[6].length),
    },
  ].filter((column) => !column.hidden);
  let sorted = columns[0];
  let sign = -1;
  let most = PAGE;

  function compare(one, other) {
    const [a, b] = [sorted.key(one), sorted.key(other)];
    if (typeof a === "string") return sign * a.localeCompare(b, "en", { numeric: true });
    return Number.isNaN(b) - Number.isNaN(a) || sign * ((a > b) - (a < b)); // NaN first, where it is seen
  }

  function line(row) {
    const cells = columns.map(({ key, cell, className = "" }) => make("td", { className }, ...(cell ? cell(row) : [key(row)])));
    const index = report.players.findIndex((player) => player.number === row[0]);
    const onclick = () => (watch(index), $("#player").scrollIntoView({ behavior: "smooth" }), $("#slider").focus({ preventScroll: true }));
    return make("tr", {}, ...cells, make("td", {}, index < 0 ? "" : make("button", { onclick }, "Watch")));
  }

  function draw() {
    const words = $("#filter").value.toLowerCase().split(/\s+/);
    const matches = (row) => words.every((word) => [row[5], ...labelsOf(row)].join(" ").toLowerCase().includes(word));
    const rows = report.table.filter(matches).sort(compare);
    $("#episodes tbody").replaceChildren(...rows.slice(0, most).map(line));
    $("#shown").textContent = `${number(Math.min(most, rows.length))} of ${number(rows.length)} shown`;
    $("#more").hidden = rows.length <= most;
    for (const column of columns) {
      if (column === sorted) column.header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      else column.header.removeAttribute("aria-sort");
    }
  }

  for (const column of columns) {
    const onclick = () => (([sign, sorted] = [column === sorted ? -sign : -1, column]), draw());
    column.header = make("th", { className: column.className ?? "" }, make("button", { onclick }, column.name));
  }
  $("#episodes thead tr").append(...columns.map((column) => column.header), make("th"));
  $("#filter").oninput = draw;
  $("#more").onclick = () => ((most += 5 * PAGE), draw());
  $("#episodes").hidden = false;
  draw();
}
