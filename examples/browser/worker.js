// Runs Python, off the page's thread. It posts `progress`, then `isReady` or `failure`, and after
// that an `answer` or a `failure` for each request.

// Pyodide tells nothing while it downloads, so count what passes through fetch.
function countDownloads(report) {
  const plainFetch = fetch;
  let bytes = 0;
  self.fetch = async (...request) => {
    const response = await plainFetch(...request);
    if (!response.ok) {
      postMessage({ failure: `${response.url} gave status ${response.status}` });
    }
    const counter = new WritableStream({ write: (chunk) => report((bytes += chunk.length)) });
    response.clone().body.pipeTo(counter);
    return response;
  };
}

async function start(downloadBytes) {
  countDownloads((bytes) => {
    const stage = bytes < downloadBytes ? "Downloading Python" : "Starting Python";
    postMessage({ progress: { stage, share: 0.6 * Math.min(bytes / downloadBytes, 1) } });
  });
  const { loadPyodide } = await import("./pyodide/pyodide.mjs");
  const names = ["canary.py", "demo.py"];
  const sources = names.map(async (name) => (await fetch(name)).text());
  const [pyodide, ...texts] = await Promise.all([loadPyodide(), ...sources]);
  names.forEach((name, index) => pyodide.FS.writeFile(name, texts[index]));
  postMessage({ progress: { stage: "Loading canary.py", share: 0.8 } });
  return pyodide.pyimport("demo");
}

let demo;

onmessage = async ({ data }) => {
  try {
    if (demo) {
      postMessage({ answer: JSON.parse(demo.answer(JSON.stringify(data))) });
    } else {
      demo = await start(data.downloadBytes);
      postMessage({ isReady: true });
    }
  } catch (error) {
    postMessage({ failure: String(error.message).trim().split("\n").pop() });
  }
};

// Pyodide only logs a download that breaks, and would then wait for ever.
onunhandledrejection = ({ reason }) => postMessage({ failure: String(reason) });
