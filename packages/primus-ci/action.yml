name: primus-ci
description: Select the test suites that a change can affect, and summarise tests, coverage and run time.

inputs:
  commands:
    description: >-
      primus-ci command lines, one a line, without the program's name. Quotes group words; no shell sees them.
      All of them run, and the step fails if one does.
    required: true
  working-directory:
    description: The folder to run in.
    default: .
  token:
    description: "For `runtime`, which needs the permission `actions: read`."
    default: ${{ github.token }}

outputs:
  matrix:
    description: From select-tests, a job matrix of the selected suites.
    value: ${{ steps.run.outputs.matrix }}
  groups:
    description: From select-tests, such a matrix for each group that has a selected suite.
    value: ${{ steps.run.outputs.groups }}
  any:
    description: From select-tests, "true" if it selected a suite.
    value: ${{ steps.run.outputs.any }}
  log-dir:
    description: From log-dir, the folder's name or path.
    value: ${{ steps.run.outputs.log-dir }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.13"
        update-environment: false # later steps keep the Python that they had
    # The code beside this file needs only the standard library, so nothing is installed from an index.
    - id: run
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PRIMUS_CI_COMMANDS: ${{ inputs.commands }}
        PRIMUS_CI_PYTHON: ${{ steps.python.outputs.python-path }}
        GITHUB_TOKEN: ${{ inputs.token }}
      # That Python finds libpython by itself only in /opt/hostedtoolcache, where GitHub's own runners keep it.
      run: |
        export LD_LIBRARY_PATH="${PRIMUS_CI_PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PRIMUS_CI_PYTHON" -I -B "$GITHUB_ACTION_PATH/action.py" </dev/null
