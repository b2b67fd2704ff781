#!/bin/bash
if [ "$(python -c 'from stats import mean; print(mean([1, 2]), mean([2, 3, 8, 4]))')" = "1.5 4.25" ]; then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
