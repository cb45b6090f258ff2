name: CI

on:
  pull_request:
  merge_group:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      ref:
        description: A branch, tag or commit to test instead of the branch chosen above
        required: false

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  # Every other job checks out this job's commit, so a branch that moves cannot split a run.
  # The suites, and what their jobs are given, come from [tool.primus-ci] in pyproject.toml.
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      commit: ${{ steps.checkout.outputs.commit }}
      groups: ${{ steps.select.outputs.groups }}
    steps:
      - id: checkout
        uses: actions/checkout@v7
        with:
          ref: ${{ inputs.ref || github.sha }}
          fetch-depth: 0
          persist-credentials: false
      - id: select
        uses: ./packages/primus-ci
        with:
          commands: select-tests

  lint:
    needs: plan
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ needs.plan.outputs.commit }}
          persist-credentials: false
      - uses: astral-sh/setup-uv@v8.3.2
        with:
          activate-environment: true
      - run: uv sync --all-packages --group dev
      - run: ruff check --output-format github
      - run: ruff format --check
      - run: mypy
      - run: lint-imports
      - uses: docker://rhysd/actionlint:1.7.12

  wheels:
    needs: plan
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ needs.plan.outputs.commit }}
          persist-credentials: false
      - uses: astral-sh/setup-uv@v8.3.2
      - run: uv build --all-packages
      - uses: actions/upload-artifact@v7
        with:
          name: wheels
          path: dist/
          if-no-files-found: error
          overwrite: true

  unit:
    name: ${{ matrix.suite }}
    needs: plan
    strategy:
      matrix: ${{ fromJSON(needs.plan.outputs.groups).unit }}
    uses: ./.github/workflows/suite.yml
    with:
      commit: ${{ needs.plan.outputs.commit }}
      suite: ${{ toJSON(matrix) }}

  # A pull request gets every result at once. In the merge queue, one failure has settled the matter.
  e2e:
    name: ${{ matrix.suite }}
    needs: [plan, lint, wheels, unit]
    if: >-
      !cancelled() && needs.plan.result == 'success' && fromJSON(needs.plan.outputs.groups).e2e
      && !(github.event_name == 'merge_group' && contains(needs.*.result, 'failure'))
    strategy:
      fail-fast: ${{ github.event_name == 'merge_group' }}
      matrix: ${{ fromJSON(needs.plan.outputs.groups).e2e }}
    uses: ./.github/workflows/suite.yml
    with:
      commit: ${{ needs.plan.outputs.commit }}
      suite: ${{ toJSON(matrix) }}

  slow:
    name: ${{ matrix.suite }}
    needs: [plan, lint, wheels, unit, e2e]
    if: >-
      !cancelled() && needs.plan.result == 'success' && fromJSON(needs.plan.outputs.groups).slow
      && !(github.event_name == 'merge_group' && contains(needs.*.result, 'failure'))
    strategy:
      fail-fast: ${{ github.event_name == 'merge_group' }}
      matrix: ${{ fromJSON(needs.plan.outputs.groups).slow }}
    uses: ./.github/workflows/suite.yml
    with:
      commit: ${{ needs.plan.outputs.commit }}
      suite: ${{ toJSON(matrix) }}

  # Selected only by the schedule and in a manual run.
  nightly:
    name: ${{ matrix.suite }}
    needs: plan
    if: fromJSON(needs.plan.outputs.groups).nightly
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.groups).nightly }}
    uses: ./.github/workflows/suite.yml
    with:
      commit: ${{ needs.plan.outputs.commit }}
      suite: ${{ toJSON(matrix) }}

  # Off until the repository variable GPU_RUNNER names a runner's label.
  gpu:
    name: ${{ matrix.suite }}
    needs: [plan, lint, wheels, unit, e2e]
    if: >-
      !cancelled() && needs.plan.result == 'success' && fromJSON(needs.plan.outputs.groups).gpu
      && !(github.event_name == 'merge_group' && contains(needs.*.result, 'failure'))
      && vars.GPU_RUNNER
    strategy:
      matrix: ${{ fromJSON(needs.plan.outputs.groups).gpu }}
    uses: ./.github/workflows/suite.yml
    with:
      commit: ${{ needs.plan.outputs.commit }}
      suite: ${{ toJSON(matrix) }}
      runner: ${{ vars.GPU_RUNNER }}

  # The one check to require: it always runs, and a suite that wasn't selected doesn't hold it up.
  result:
    needs: [plan, lint, wheels, unit, e2e, slow, nightly, gpu]
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      actions: read
    steps:
      - if: needs.plan.result == 'success'
        uses: actions/checkout@v7
        with:
          ref: ${{ needs.plan.outputs.commit }}
          fetch-depth: 0
          persist-credentials: false
      - if: needs.plan.result == 'success'
        uses: actions/download-artifact@v8
        with:
          pattern: reports-*
          merge-multiple: true
          path: .reports
      - if: needs.plan.result == 'success'
        uses: ./packages/primus-ci
        with:
          commands: |
            junit --check .reports/*.xml
            coverage unit=.reports/unit*.json ${{ hashFiles('.reports/e2e*.json') && 'e2e=.reports/e2e*.json' || '' }} ${{ github.event_name == 'pull_request' && '--changed HEAD~1..HEAD' || '' }}
            runtime
      - name: Fail if any job did
        if: contains(needs.*.result, 'failure') || contains(needs.*.result, 'cancelled')
        run: exit 1
