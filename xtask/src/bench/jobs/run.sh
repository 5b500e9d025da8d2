#!/bin/sh
# Runs one job, checks its result, and prints `ok` or `err`.
export HOME=/tmp PATH=/usr/bin:/bin
cd /tmp || exit
case $1 in
numpy) python3 -c 'import numpy; assert numpy.arange(10000).reshape(100, 100).trace() == 499950' ;;
pytest) python3 -m pytest --quiet -p no:cacheprovider /jobs/test_words.py >/dev/null ;;
node) node -e 'assert.equal(crypto.createHash("sha256").update("a").digest("hex").length, 64)' ;;
cc) gcc -O2 -o sort /jobs/sort.c && [ "$(./sort)" = 999 ] ;;
git) changes=$(git -C /jobs/tree --no-optional-locks status --porcelain) && [ -z "$changes" ] ;;
nothing) ;;
*) false ;;
esac && echo ok || echo "err the job $1 failed"
