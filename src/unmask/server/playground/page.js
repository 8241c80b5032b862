// Text from the user or the model reaches the page through textContent alone.
const byId = (id) => document.getElementById(id);
const form = byId("request"), text = byId("text"), slider = byId("step");
const HINTS = {
  generate: "A beginning to continue, or nothing.",
  fill: "Write ___ for a blank, or select some words and blank them. ___{3 words} sets a size.",
  rewrite: "Select any words that must stay, and keep them.",
};
const STEP_MILLISECONDS = 110, REPLAY_MILLISECONDS = 2500, SEEN_LIVE_MILLISECONDS = 800;

let model, history = [], running, player, lastSeed = 0;

function ask(path, options = {}) {
  const key = byId("key").value;
  return fetch(path, { ...options, headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) } });
}

async function connect() {
  const response = await ask("v1/models");
  byId("login").hidden = response.status !== 401;
  if (response.status === 401 && !byId("key").value) return byId("key").focus();
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  model = answer.data[0].unmask;
  byId("model").textContent = `${answer.data[0].id} · ${model.recipe} · up to ${model.context} tokens`;
  for (const radio of form.elements.verb) radio.parentElement.hidden = !(radio.value in model.verbs);
  offer("label", model.labels.map((label) => [label, label]));
  offer("steer", ["toward", "away"].flatMap((way) => (model.classifier?.labels ?? []).map((label) => `${way} ${label}`)).map((one) => [one, one]));
  form.hidden = false;
  choose("generate");
  text.focus();
}

function offer(name, choices) {
  const select = form.elements[name], chosen = select.value;
  select.replaceChildren(new Option("", ""), ...choices.map(([shown, value]) => new Option(shown, value, false, value === chosen)));
}

function choose(verb) {
  const { options, orders } = model.verbs[verb], isPairs = model.task === "pairs";
  const also = { seed: true, label: model.labels.length, order: orders.length, source: isPairs && verb !== "generate" };
  form.elements.verb.value = verb;
  offer("order", orders.map((order) => [order, order]));
  for (const label of form.querySelectorAll("[data-option]")) {
    label.hidden = label.control.disabled = !(options.includes(label.dataset.option) || also[label.dataset.option]);
  }
  byId("text-name").textContent = !isPairs ? "Text" : verb === "generate" ? "Source" : "Target";
  byId("hint").textContent = isPairs && verb === "generate" ? "The model writes its target." : HINTS[verb];
  byId("blank").hidden = !model.verbs.fill;
  byId("hold").hidden = !model.verbs.rewrite?.options.includes("keep");
  showCommand();
}

function settings() {
  const chosen = {};
  for (const { control } of form.querySelectorAll("[data-option]:not([hidden])")) {
    const { name, value, type, dataset } = control;
    if (!value.trim()) continue;
    if (name === "steer") chosen[value.split(" ")[0]] = value.slice(value.indexOf(" ") + 1);
    else chosen[name] = "list" in dataset ? value.split("\n").filter((line) => line.trim()) : type === "number" ? Number(value) : value;
  }
  return { seed: lastSeed, ...chosen };
}

const quoted = (word) => (/^[\w@%+:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function showCommand() {
  const chosen = settings(), words = ["unmask", form.elements.verb.value, "-m", model.name];
  if (model.int8) words.push("--int8");
  if (chosen.toward || chosen.away) words.push("--classifier", model.classifier.name);
  for (const [name, values] of Object.entries(chosen)) {
    for (const value of [values].flat()) words.push(`--${name.replaceAll("_", "-")}`, String(value));
  }
  if (text.value.startsWith("-")) words.push("--");
  if (text.value) words.push(text.value);
  byId("command").textContent = words.map(quoted).join(" ");
}

// The selected words, without the spaces that a double click takes along.
function selection() {
  const selected = text.value.slice(text.selectionStart, text.selectionEnd);
  const start = text.selectionStart + selected.length - selected.trimStart().length;
  return [start, start + selected.trim().length];
}

function blank() {
  text.setRangeText("___", ...selection(), "end");
  choose("fill");
  text.focus();
}

function keep() {
  const phrase = text.value.slice(...selection()), kept = form.elements.keep;
  if (!phrase) throw new Error("Select the words to keep first.");
  kept.value = [kept.value.trim(), phrase].filter(Boolean).join("\n");
  byId("status").textContent = `Keeping “${phrase}”.`;
  choose("rewrite");
  text.focus();
}

function draw(pieces) {
  byId("output").replaceChildren(...pieces.map(([piece, confidence]) => {
    const span = document.createElement("span");
    span.textContent = piece ?? " ░░";
    span.className = piece === null ? "mask" : confidence === null ? "given" : "written";
    if (confidence !== null) {
      span.title = `${Math.round(100 * confidence)}%`;
      span.style.setProperty("--confidence", span.title);
    }
    return span;
  }));
}

function showStep(step) {
  slider.value = step;
  byId("step-name").textContent = `Step ${step} of ${slider.max}`;
  draw(history[step]);
}

function replay() {
  clearInterval(player);
  showStep(0);
  player = setInterval(() => {
    if (slider.valueAsNumber < history.length - 1) showStep(slider.valueAsNumber + 1);
    else clearInterval(player);
  }, Math.min(STEP_MILLISECONDS, REPLAY_MILLISECONDS / history.length));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n\n");
    rest = lines.pop();
    yield* lines.map((line) => line.slice("data: ".length)).filter((data) => data !== "[DONE]").map((data) => JSON.parse(data));
  }
}

async function run() {
  running?.abort();
  clearInterval(player);
  const own = (running = new AbortController()), started = performance.now();
  lastSeed = Math.floor(Math.random() * 1e6);
  showCommand();
  slider.disabled = byId("replay").disabled = true;
  byId("stop").hidden = false;
  byId("status").textContent = "Writing…";
  byId("step-name").textContent = "";
  try {
    const body = JSON.stringify({ text: text.value, ...settings(), stream: true, frames: true });
    const response = await ask(`v1/${form.elements.verb.value}`, { method: "POST", body, signal: own.signal });
    for await (const event of response.ok ? events(response) : [await response.json()]) {
      if (event.error) throw new Error(event.error.message);
      if (event.object === "frame") draw(event.pieces);
      else finish(event.results[0], performance.now() - started);
    }
  } catch (error) {
    if (running === own) byId("status").textContent = own.signal.aborted ? "Stopped." : "";
    if (!own.signal.aborted) throw error;
  } finally {
    if (running === own) byId("stop").hidden = true;
  }
}

function finish(result, milliseconds) {
  history = result.history;
  slider.max = history.length - 1;
  slider.disabled = byId("replay").disabled = false;
  byId("status").textContent = `Done: ${result.calls} passes in ${(milliseconds / 1000).toFixed(2)} s.`;
  showStep(history.length - 1);
  if (milliseconds < SEEN_LIVE_MILLISECONDS && !matchMedia("(prefers-reduced-motion)").matches) replay();
}

async function copy() {
  getSelection().selectAllChildren(byId("command"));
  // Browsers offer the clipboard only over HTTPS and at localhost.
  await navigator.clipboard?.writeText(byId("command").textContent);
  byId("status").textContent = navigator.clipboard ? "Copied." : "Selected. Press Ctrl+C to copy it.";
}

const reporting = (action) => async (event) => {
  event?.preventDefault();
  byId("error").textContent = "";
  try {
    await action();
  } catch (error) {
    byId("error").textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
  }
};

byId("login").onsubmit = reporting(connect);
form.onsubmit = reporting(run);
form.oninput = ({ target }) => {
  if (target.name === "verb") choose(target.value);
  else if (target !== slider) showCommand();
};
slider.oninput = () => {
  clearInterval(player);
  showStep(slider.valueAsNumber);
};
for (const [id, action] of Object.entries({ blank, hold: keep, copy, replay, stop: () => running.abort() })) byId(id).onclick = reporting(action);
document.onkeydown = (event) => {
  const isRun = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  const button = byId(isRun ? "run" : event.key === "Escape" ? "stop" : event.altKey && { KeyB: "blank", KeyK: "hold" }[event.code]);
  if (!button?.checkVisibility()) return;
  event.preventDefault();
  button.click();
};
reporting(connect)();
