// Ties the forms to Python.

import { Python } from "./python.js";
import { failure, result } from "./results.js";

const FIRST_PACK = "baseline-critical";
const RUNAWAY_PACK = {
  name: "runaway",
  contracts: [{ id: "RUNAWAY", type: "must_contain", value: "(.*)*(?!)" }],
};

function showStatus({ stage, share, failure }) {
  const status = document.querySelector("#status");
  status.className = failure ? "error" : share === 1 ? "pass" : "";
  status.querySelector("span").textContent = failure ? `Python did not start: ${failure}` : stage;
  status.querySelector("progress").value = share ?? 0;
}

function offerPacks(packs) {
  const choice = document.querySelector("#packs");
  const texts = { ...packs, "a runaway pattern": JSON.stringify(RUNAWAY_PACK, null, 2) };
  choice.append(...Object.keys(texts).map((name) => new Option(name)));
  choice.value = FIRST_PACK;
  choice.onchange = () => (choice.form.elements.pack.value = texts[choice.value]);
  choice.onchange();
}

function connect(form, python) {
  const button = form.querySelector("button");
  const shown = form.querySelector("[role=status]");
  // A verdict must not seem to hold for text that has changed since.
  form.oninput = () => shown.classList.add("stale");
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    shown.className = "";
    shown.replaceChildren();
    try {
      const answer = await python.ask(form.id, Object.fromEntries(new FormData(form)));
      shown.replaceChildren(...result(form.id, answer));
    } catch (error) {
      shown.replaceChildren(...failure(error.message));
    }
    button.disabled = false;
    if (event.submitter) shown.scrollIntoView({ block: "nearest" });
  };
  form.requestSubmit();
}

try {
  const response = await fetch("manifest.json");
  if (!response.ok) throw new Error("this page is put together by serve.py");
  const { downloadBytes, packs } = await response.json();
  const python = new Python(downloadBytes, showStatus);
  offerPacks(packs);
  for (const form of document.forms) connect(form, python);
} catch (error) {
  showStatus({ failure: error.message });
}
