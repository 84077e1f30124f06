// A small app on the AI SDK: node ai_sdk.mjs VENDOR MODEL, with the prompt on stdin.
import { readFileSync } from "node:fs";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

// Node's fetch ignores HTTPS_PROXY, so this keeps every call on the machine.
const send = globalThis.fetch;
globalThis.fetch = (url, options) => {
  if (new URL(url).hostname !== "127.0.0.1") throw new Error(`a live call to ${url}`);
  return send(url, options);
};

const [vendor, model] = process.argv.slice(2);
const provider = (await import(`@ai-sdk/${vendor}`))[vendor];
const find_order = tool({
  inputSchema: z.object({ order: z.string(), note: z.string() }),
  execute: ({ order }) => `${order} has shipped`,
});
const { text } = await generateText({
  model: provider(model),
  prompt: readFileSync(0, "utf8"),
  tools: { find_order },
  stopWhen: stepCountIs(3),
});
console.log(text);
