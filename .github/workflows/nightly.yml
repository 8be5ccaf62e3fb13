name: nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read
  actions: read # to fetch the baseline

concurrency: nightly-${{ github.ref }}

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 215
    env:
      DEVICE: cpu
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
    steps: &steps
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Fetch the last finished night
        env:
          GH_TOKEN: ${{ github.token }}
        shell: bash
        run: |
          nights=$(gh run list --workflow nightly.yml --branch "$GITHUB_REF_NAME" \
            --status completed --limit 30 --json databaseId --jq '.[].databaseId')
          for night in $nights; do
            folder="$RUNNER_TEMP/night-$night"
            # A night that was cut short has its rows, but no summary.
            if gh run download "$night" --name "nightly-$DEVICE" --dir "$folder" &&
              [ -f "$folder/summary.md" ]; then
              mv "$folder" "$RUNNER_TEMP/baseline"
              exit 0
            fi
          done
          echo "::notice::There is no earlier night, so this run is judged on its own."

      - name: Audit
        timeout-minutes: 150 # before the job's limit, so that the finished rows are uploaded
        run: make nightly OUT="reports/nightly/$DEVICE" BASELINE="$RUNNER_TEMP/baseline" ARGS="--device $DEVICE"

      - name: Hunt
        if: ${{ !cancelled() }}
        timeout-minutes: 20
        run: make hunt OUT="reports/nightly/$DEVICE" ARGS="--device $DEVICE"

      - name: Attention
        if: ${{ !cancelled() }}
        timeout-minutes: 35
        run: make attention OUT="reports/nightly/$DEVICE" ARGS="--device $DEVICE"

      - name: Write the job summary
        if: always()
        run: |
          cat "reports/nightly/$DEVICE/summary.md" >> "$GITHUB_STEP_SUMMARY" ||
            echo "The run did not finish. See the log of the Audit step." >> "$GITHUB_STEP_SUMMARY"
          for part in hunt attention attention-hunt; do
            cat "reports/nightly/$DEVICE/$part/summary.md" >> "$GITHUB_STEP_SUMMARY" ||
              echo "The $part did not finish. See the log of its step." >> "$GITHUB_STEP_SUMMARY"
          done

      - name: Upload the rows and reports
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: nightly-${{ env.DEVICE }}
          path: reports/nightly/${{ env.DEVICE }}
          overwrite: true # when the job is run again

  gpu:
    # Off until the repository variable PARITY_GPU_RUNNER holds a self-hosted runner's label.
    if: vars.PARITY_GPU_RUNNER != ''
    runs-on: [self-hosted, "${{ vars.PARITY_GPU_RUNNER }}"]
    timeout-minutes: 215
    env:
      DEVICE: cuda
    steps: *steps
