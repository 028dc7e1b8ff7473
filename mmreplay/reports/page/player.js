// One slider moves every camera, plot and text of an episode. Returns a function that loads the episode at a position.
function startPlayer() {
  const slider = $("#slider");
  let episode, pictures, plots, texts;
  let at = 0;
  let timer = null;

  function seek(place) {
    at = slider.value = Math.max(0, Math.min(place, episode.ids.length - 1));
    episode.cameras.forEach((camera, i) => (pictures[i].src = camera.frames[Math.floor(at / episode.stride)]));
    plots.forEach((plot) => plot.show(at));
    episode.texts.forEach((text, i) => (texts[i].textContent = text.changes.findLast(([from]) => from <= at)[1]));
    const last = (episode.ids.length - 1) * episode.step;
    $("#position").value = `${number(at * episode.step)} of ${number(last)} · step ${episode.ids[at]}`;
  }

  function pause() {
    cancelAnimationFrame(timer);
    timer = null;
    $("#play").textContent = "Play";
  }

  function toggle() {
    if (timer !== null) return pause();
    if (at === episode.ids.length - 1) seek(0);
    let before = performance.now();
    let owed = 0; // the fraction of a step that has passed
    function advance(now) {
      owed += (Math.max(0, now - before) / 1000) * ((report.fps * $("#speed").value) / episode.step);
      before = now;
      if (owed >= 1) seek(at + Math.floor(owed));
      owed %= 1;
      if (at === episode.ids.length - 1) pause();
      else timer = requestAnimationFrame(advance);
    }
    timer = requestAnimationFrame(advance);
    $("#play").textContent = "Pause";
  }

  function load(index) {
    pause();
    episode = report.players[index];
    slider.max = episode.ids.length - 1;
    const sharpen = (event) => event.target.classList.toggle("small", event.target.naturalWidth < 160);
    pictures = episode.cameras.map((camera) => make("img", { alt: camera.key, onload: sharpen }));
    const figures = episode.cameras.map((camera, i) => make("figure", {}, make("figcaption", {}, camera.key), pictures[i]));
    $("#cameras").replaceChildren(...figures);
    texts = episode.texts.map(() => make("span"));
    const labels = report.table.find((row) => row[0] === episode.number)[6];
    $("#texts").replaceChildren(...pairs([...episode.texts.map((text, i) => [text.key, texts[i]]), ...labels]));
    clearCharts($("#plots"));
    const x = episode.ids.map((id, place) => place * episode.step);
    const height = episode.plots.length > 3 ? 96 : 124;
    plots = episode.plots.map(({ key, elements, lines, stepped }) => {
      const named = lines.map((values, i) => ({ name: elements[i], values }));
      return chart($("#plots"), { title: key, x, lines: named, height, stepped, seek });
    });
    seek(0);
  }

  slider.oninput = () => seek(+slider.value);
  $("#play").onclick = toggle;
  document.onkeydown = (event) => {
    const box = $("#player").getBoundingClientRect();
    const isElsewhere = event.target.matches("input[type=search], select") || event.altKey || event.ctrlKey || event.metaKey;
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (isElsewhere) return;
    if (direction) {
      pause();
      seek(at + direction * (event.shiftKey ? 10 : 1));
    } else if (event.key === " " && !event.target.matches("button:not([aria-pressed=true])") && box.bottom > 0 && box.top < innerHeight) {
      toggle();
    } else return;
    event.preventDefault();
  };

  $("#player").hidden = false;
  const names = report.players.map(({ number, why }) => `Episode ${number}${why && ` · ${why}`}`);
  const press = choices($("#choices"), names, load);
  press(0);
  return press;
}
