// Line charts that follow their parent's width and the colour scheme.
const charts = new Set();
const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const colour = (index) => style("--series").split(/\s+/)[index % 8];

function tick(value, spacing) {
  if (Math.abs(value) >= 1e15 || spacing < 1e-4) return value === 0 ? "0" : value.toPrecision(3);
  const unit = [[1e9, "G"], [1e6, "M"], [1e3, "k"]].find(([size]) => Math.abs(value) >= size && spacing >= size / 20);
  return unit ? +(value / unit[0]).toFixed(2) + unit[1] : (+value.toFixed(4)).toLocaleString("en-US");
}

function axis(more) {
  return {
    stroke: () => style("--quiet"),
    font: "11px system-ui, sans-serif",
    grid: { stroke: () => style("--line"), width: 1 },
    ticks: { show: false },
    values: (plot, values, index, space, spacing) => values.map((value) => tick(value, spacing)),
    ...more,
  };
}

function paddedRange(plot, low, high) {
  if (low === null || !Number.isFinite(high - low)) return [0, 1];
  const margin = (high - low) * 0.08 > Math.abs(high) * 1e-9 ? (high - low) * 0.08 : Math.abs(high) * 0.1 || 1;
  return [low - margin, high + margin];
}

// `lines` each have a name and values. A `band` is two more, which are shaded between.
// A chart with `seek` has a marker that `show` moves. Any other follows the pointer, and zooms by dragging.
function chart(parent, { title, detail = "", xName, x, lines, band = [], height = 170, stepped = false, seek = null }) {
  const readings = lines.map(() => make("b"));
  const swatches = lines.map(() => make("i", { className: "swatch" }));
  const place = make("span");
  const entries = lines.map((line, i) => make("span", {}, swatches[i], line.name && `${line.name} `, readings[i]));
  const heading = make("h3", {}, title, " ", make("span", { className: "quiet" }, detail));
  const holder = make("div", { className: "chart" });
  parent.append(make("div", {}, make("div", { className: "legend" }, heading, ...entries, place), holder));

  function read(index) {
    lines.forEach((line, i) => (readings[i].textContent = number(line.values[index])));
    if (xName) place.textContent = `at ${xName} ${number(Math.round(x[index]))}`;
  }
  const series = lines.map((line, i) => ({
    stroke: () => colour(i) + (line.faint ? "55" : ""),
    width: lines.length > 4 ? 1 : 1.5,
    dash: i >= 8 ? [4, 3] : [],
    points: { show: x.length <= 30, size: 5, fill: () => colour(i) },
    ...(stepped && { paths: uPlot.paths.stepped({ align: 1 }) }),
  }));
  const wholeNumbers = Array.from({ length: 45 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));
  const options = {
    width: holder.clientWidth,
    height,
    padding: [8, 14, 0, 0],
    legend: { show: false },
    cursor: { show: !seek, y: false, points: { show: false } },
    scales: { x: { time: false, range: (plot, a, b) => (x.length > 1 ? [a, b] : [x[0] - 1, x[0] + 1]) }, y: { range: paddedRange } },
    axes: [axis({ size: 24, space: 70, incrs: wholeNumbers }), axis({ size: 52, space: 24 })],
    series: [{}, ...series, ...band.map(() => ({ stroke: "transparent", points: { show: false } }))],
    bands: band.length ? [{ series: [lines.length + 1, lines.length + 2], fill: colour(0) + "28" }] : [],
    hooks: { setCursor: seek ? [] : [(plot) => read(plot.cursor.idx ?? x.length - 1)] },
  };
  const plot = new uPlot(options, [x, ...lines.map((line) => line.values), ...band], holder);
  const over = holder.querySelector(".u-over");
  const marker = make("div", { className: "marker" });

  function show(index) {
    marker.style.left = `${x.length > 1 ? (100 * (x[index] - x[0])) / (x.at(-1) - x[0]) : 50}%`;
    read(index);
  }
  if (seek) {
    over.append(marker);
    over.onpointerdown = over.onpointermove = (event) => {
      if (!(event.buttons & 1)) return;
      const box = over.getBoundingClientRect();
      seek(Math.round(((event.clientX - box.left) / box.width) * (x.length - 1)));
    };
  }
  function paint() {
    swatches.forEach((swatch, i) => (swatch.style.background = colour(i)));
    plot.redraw();
  }
  const observer = new ResizeObserver(() => {
    if (holder.clientWidth !== plot.width) plot.setSize({ width: holder.clientWidth, height });
  });
  observer.observe(holder);
  const handle = { holder, paint, show, remove: () => (observer.disconnect(), plot.destroy(), charts.delete(handle)) };
  charts.add(handle);
  swatches.forEach((swatch, i) => (swatch.style.background = colour(i)));
  read(x.length - 1);
  return handle;
}

function clearCharts(parent) {
  for (const handle of charts) if (parent.contains(handle.holder)) handle.remove();
  parent.replaceChildren();
}

matchMedia("(prefers-color-scheme: dark)").onchange = () => charts.forEach((handle) => handle.paint());
