# Copy to .github/workflows/canary.yml.
name: canary

on:
  pull_request:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Your code against recorded answers. It needs no key, so it works for forks.
  replay:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install bottle pyyaml jsonschema -r requirements.txt
      - run: python canary.py run --replay-calls calls.jsonl --junit reports/junit.xml --md reports/comment.md
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: canary
          path: reports/

  # A job of its own, so that the pull request's code never runs beside a token that can write.
  # A fork gets no such token. It still has the annotations and the summary.
  comment:
    needs: replay
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v7
        continue-on-error: true
        with:
          name: canary
      - name: Comment, in the place of the last one
        env:
          GH_TOKEN: ${{ github.token }}
          URL: ${{ github.event.pull_request.html_url }}
        run: |
          # Or an earlier, green comment would stand.
          [ -f comment.md ] || echo "canary.py gave no verdict. See the log of the job." > comment.md
          gh pr comment "$URL" --body-file comment.md --edit-last --create-if-none

  # The live model against the committed baseline: only this sees the model change.
  drift:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install bottle pyyaml jsonschema -r requirements.txt
      # The calls go through the proxy, as the baseline's did, so that tool calls and costs compare.
      - run: >-
          python canary.py check --budget 5 --record-calls "$RUNNER_TEMP/calls.jsonl"
          --junit reports/junit.xml --html reports/report.html
        env:
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: canary
          path: reports/
