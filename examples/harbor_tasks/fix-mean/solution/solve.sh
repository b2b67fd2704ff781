#!/bin/bash
sed -i "s|//|/|" /app/stats.py
