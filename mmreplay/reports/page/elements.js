// Building the page. Names and labels are users' text, so they only ever become text nodes.
const report = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function number(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size < 1e-3 && size > 0)) return value.toExponential(2);
  return value.toLocaleString("en-US", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

const pairs = (list) => list.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]);

// A row of buttons, of which one is pressed. Returns a function that presses the one at a position.
function choices(parent, names, choose) {
  const buttons = names.map((name, index) => make("button", { onclick: () => press(index) }, name));
  function press(index) {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    choose(index);
  }
  parent.replaceChildren(...buttons);
  return press;
}
