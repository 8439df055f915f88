#!/usr/bin/env bash
# Install, then run the main workflow on a simulated market. Each run gets a new directory under quickstart/.
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""

mkdir -p "$root/quickstart"
cd "$(mktemp -d "$root/quickstart/run-XXXX")"
export QLIB_DATA="$PWD/qlib_data"
qlib-film init
qlib-film simulate baostock_files
qlib-film convert baostock_files --to "$QLIB_DATA"
qrun workflows/film_tcn_csi_all.yaml
cp mlruns/*/*/artifacts/report.html .
echo
echo "These results come from a simulated market with a planted signal. They say nothing about real stocks."
echo "Report: $PWD/report.html"
