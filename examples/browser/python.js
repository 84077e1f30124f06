// Python in a Web Worker. A regex cannot be interrupted, so at the deadline the whole worker is
// ended, and another takes its place.

const DEADLINE_S = 10;

export class Python {
  #downloadBytes;
  #showStatus;
  #worker;
  #started;
  #hasFailed;
  #queue = Promise.resolve();

  constructor(downloadBytes, showStatus) {
    this.#downloadBytes = downloadBytes;
    this.#showStatus = showStatus;
    this.#restart();
  }

  // One request at a time, so that each has the whole deadline to itself.
  ask(form, fields) {
    const answer = this.#queue.then(() => this.#answer([form, fields]));
    this.#queue = answer.catch(() => {});
    return answer;
  }

  async #answer(request) {
    if (this.#hasFailed) this.#restart();
    await this.#started;
    let timer;
    const deadline = new Promise((_, reject) => {
      const cause = `timed out after ${DEADLINE_S} s. A pattern may have run away`;
      timer = setTimeout(() => reject(new Error(cause)), DEADLINE_S * 1000);
    });
    try {
      return (await Promise.race([this.#exchange(request), deadline])).answer;
    } catch (error) {
      this.#restart();
      throw error;
    } finally {
      clearTimeout(timer);
    }
  }

  #restart() {
    this.#hasFailed = false;
    this.#worker?.terminate();
    this.#worker = new Worker("worker.js", { type: "module" });
    this.#showStatus({ stage: "Starting Python", share: 0 });
    this.#started = this.#exchange({ downloadBytes: this.#downloadBytes });
    this.#started.then(
      () => this.#showStatus({ stage: "Ready", share: 1 }),
      (error) => {
        this.#hasFailed = true;
        this.#worker.terminate();
        this.#showStatus({ failure: error.message });
      },
    );
  }

  #exchange(request) {
    return new Promise((resolve, reject) => {
      this.#worker.onerror = (event) => reject(new Error(event.message ?? "no worker could start"));
      this.#worker.onmessage = ({ data }) => {
        if (data.progress) this.#showStatus(data.progress);
        else if ("failure" in data) reject(new Error(data.failure));
        else resolve(data);
      };
      this.#worker.postMessage(request);
    });
  }
}
