// Results as elements. Text is only ever appended as text, so no answer can make markup.

const TONES = { pass: "pass", skipped: "warn", warn: "warn" };
const SIDES = { old: "Old", new: "New" };
const ENOUGH_SAMPLES = 3;

function tag(name, className, ...children) {
  const element = document.createElement(name);
  element.className = className;
  element.append(...children.flat());
  return element;
}

function heading(verdict) {
  return tag("h3", verdict, `Verdict: ${verdict}`);
}

// The user's text, which may be written from right to left.
function userText(...children) {
  return Object.assign(tag("div", "text", ...children), { dir: "auto" });
}

function row(status, name, message) {
  const tone = TONES[status] ?? "block";
  return tag("li", tone, tag("span", "badge", status), tag("b", "", name), " ", message);
}

function rows(items) {
  return tag("ul", "", items);
}

function faultsFirst(results) {
  return results.toSorted((one, other) => one.passed - other.passed);
}

function piece({ text, contracts, isFault }) {
  if (!contracts.length) return text;
  const mark = tag("mark", isFault ? "block" : "pass", text);
  mark.title = mark.dataset.contracts = contracts.join(", ");
  return mark;
}

function score({ verdict, pieces, results, findings }) {
  const told = faultsFirst(results).map((each) => row(each.result, each.id, each.message));
  // A finding that is no contract's, such as an empty reply, still needs its line.
  const messages = results.map((each) => each.message).filter(Boolean);
  const others = findings
    .filter((each) => !messages.some((message) => each.message.includes(message)))
    .map((each) => row(each.verdict, "", each.message));
  return [heading(verdict), userText(pieces.map(piece)), rows([...others, ...told])];
}

function markedPiece({ text, mark }, label) {
  if (mark === "found") return tag("mark", "block", text);
  return mark === "changed" ? tag(label === "old" ? "del" : "ins", "", text) : text;
}

// A row's text. Neighbouring pieces that are folded go in one element that expands.
function evidenceText({ label, pieces }) {
  const stretches = [];
  for (const each of pieces) {
    if (stretches.at(-1)?.[0].is_folded === each.is_folded) stretches.at(-1).push(each);
    else stretches.push([each]);
  }
  const parts = stretches.flatMap((stretch) => {
    const content = stretch.map((each) => markedPiece(each, label));
    if (!stretch[0].is_folded) return content;
    const length = stretch.reduce((sum, { text }) => sum + [...text].length, 0);
    const summary = tag("summary", "", `${length.toLocaleString("en")} characters`);
    return tag("details", "", summary, content);
  });
  return userText(parts);
}

function evidenceRow(each) {
  const label = tag("dt", "", SIDES[each.label] ?? each.label);
  const text = tag("dd", "", evidenceText(each));
  return tag("div", each.label.startsWith(">") ? "block" : "", label, text);
}

// One item of `canary.explain`. The marks in `old` and `new` take the place of its `diff`, and the
// forms have no prompt.
function explanation({ verdict, reasons, violations, evidence, next_step: nextStep }) {
  const shown = evidence.filter(({ label }) => !["diff", "prompt"].includes(label));
  return [
    rows([
      ...reasons.map((each) => row(each.verdict, "", each.message)),
      ...violations.map((line) => tag("li", `violation ${verdict}`, line)),
    ]),
    tag("dl", "", shown.map(evidenceRow)),
    ...(nextStep ? [tag("p", "", tag("b", "", "Next: "), nextStep)] : []),
  ];
}

function drift({ verdict, explanations, counts }) {
  const isThin = Math.min(...counts) < ENOUGH_SAMPLES;
  const caveat = isThin ? ` With fewer than ${ENOUGH_SAMPLES} on a side, a change only warns.` : "";
  const outcome = explanations.length ? "" : " No change was found beyond their own noise.";
  return [
    heading(verdict),
    ...explanations.flatMap(explanation),
    tag("p", "faint", `Answers compared: ${counts[0]} old, ${counts[1]} new.${outcome}${caveat}`),
  ];
}

function trace({ verdict, results, explanations }) {
  const traces = results.flatMap(({ provider, case: name, samples: [{ assertions, trace }] }) => {
    const held = assertions.filter((each) => each.passed).map((each) => each.type);
    const size = `Steps read: ${trace.steps}. Tool calls: ${trace.tool_calls}.`;
    return [
      ...(results.length > 1 ? [tag("b", "", name)] : []),
      ...explanations.filter(({ key }) => key === `${provider}/${name}`).flatMap(explanation),
      tag("p", "faint", `${size} Rules that hold: ${held.join(", ") || "none"}.`),
    ];
  });
  return [heading(verdict), ...traces];
}

function noVerdict(title, problems) {
  return [tag("h3", "error", title), rows(problems.map((text) => tag("li", "", text)))];
}

export function failure(message) {
  return noVerdict("Error: nothing was checked", [message]);
}

export function result(form, answer) {
  if (!answer.problems) return { score, drift, trace }[form](answer);
  return noVerdict("Bad input", answer.problems);
}
