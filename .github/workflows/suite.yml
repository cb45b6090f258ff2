name: Suite

on:
  workflow_call:
    inputs:
      commit:
        type: string
        required: true
      suite:
        description: An entry of the matrix from `primus-ci select-tests`, as JSON
        type: string
        required: true
      runner:
        type: string
        default: ubuntu-latest

permissions:
  contents: read

jobs:
  pytest:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 90
    env:
      SUITE: ${{ fromJSON(inputs.suite).suite }}
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ inputs.commit }}
          persist-credentials: false
      - uses: astral-sh/setup-uv@v8.3.2
        with:
          activate-environment: true
      - run: uv sync --all-packages --group dev
      - name: Check that the GPU is there, since its tests would skip without it
        if: fromJSON(inputs.suite).group == 'gpu'
        run: python -c "import torch; assert torch.cuda.is_available()"
      - name: Test
        env:
          TESTS: ${{ join(fromJSON(inputs.suite).tests, ' ') }}
          MARKS: ${{ fromJSON(inputs.suite).marks }}
          PACKAGE: ${{ fromJSON(inputs.suite).package }}
        run: |
          read -ra tests <<<"$TESTS"
          status=0
          coverage run --parallel-mode -m pytest "${tests[@]}" -m "$MARKS" --junitxml ".reports/$SUITE.xml" || status=$?
          # 5: nothing was collected. One package may well have no test of this tier.
          if [[ $status == 5 && -n $PACKAGE ]]; then
            echo "::notice::$PACKAGE has no test that matches: $MARKS"
            rm ".reports/$SUITE.xml"
            exit 0
          fi
          coverage combine --quiet
          coverage json --quiet -o ".reports/$SUITE.json"
          exit "$status"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: reports-${{ env.SUITE }}
          path: .reports/
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
