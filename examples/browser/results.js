// Results as elements. Text is only ever appended as text, so no answer can make markup.

const HEADINGS = { pass: "Passed", warn: "Passed, with warnings", block: "Blocked" };
const TONES = { pass: "pass", skipped: "warn", warn: "warn" };
const ENOUGH_SAMPLES = 3;

function tag(name, className, ...children) {
  const element = document.createElement(name);
  element.className = className;
  element.append(...children.flat());
  return element;
}

function heading(verdict) {
  return tag("h3", verdict, HEADINGS[verdict]);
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
  return [heading(verdict), tag("p", "text", pieces.map(piece)), rows([...others, ...told])];
}

function change([was, now]) {
  return was === now ? [was] : [was && tag("del", "", was), now && tag("ins", "", now)];
}

function drift({ verdict, findings, counts, diffs }) {
  const isThin = Math.min(...counts) < ENOUGH_SAMPLES;
  const caveat = isThin ? ` With fewer than ${ENOUGH_SAMPLES} on a side, a change only warns.` : "";
  const outcome = findings.length ? "" : " No change was found beyond their own noise.";
  return [
    heading(verdict),
    ...diffs.map((pieces) => tag("p", "text", pieces.flatMap(change))),
    rows(findings.map((each) => row(each.verdict, each.kind, each.message))),
    tag("p", "faint", `Answers compared: ${counts[0]} old, ${counts[1]} new.${outcome}${caveat}`),
  ];
}

function oneTrace({ case: name, samples: [{ assertions, trace }] }, _, all) {
  const violations = assertions.flatMap((each) => each.evidence.violations ?? []);
  const steps = trace.excerpt.map(({ step, text }) => {
    const isFault = violations.some((each) => each.step === step);
    const item = tag("li", "", isFault ? tag("mark", "block", text) : text);
    item.value = step;
    return item;
  });
  const told = faultsFirst(assertions).map((each) => row(each.result, each.type, each.message));
  const title = all.length > 1 ? [tag("b", "", name)] : [];
  return [...title, tag("ol", "text", steps), rows(told)];
}

function trace({ verdict, results }) {
  return [heading(verdict), ...results.flatMap(oneTrace)];
}

export function failure(message) {
  return [heading("block"), rows([row("error", "", message)])];
}

export function result(form, answer) {
  if (!answer.problems) return { score, drift, trace }[form](answer);
  const problems = answer.problems.map((text) => tag("li", "", text));
  return [tag("h3", "block", "Bad input"), rows(problems)];
}
