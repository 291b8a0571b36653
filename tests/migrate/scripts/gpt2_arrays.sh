#!/bin/bash
# GPT-2 small in Megatron-LM's style: arrays, and most of the model left to Megatron's defaults.
set -euo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1

CARDS=${CARDS:-4}
OUT=${1:-/results/gpt2}   # the first argument moves the output
CORPUS=/corpora/web

START=(--nproc_per_node "$CARDS" --nnodes 1 --master_addr localhost --master_port 6000)
SHAPE=(
    --num-layers 12
    --hidden-size $((12 * 64))
    --num-attention-heads 12   # 64 wide
    # --swiglu
    --seq-length 1024 --max-position-embeddings 1024
)
FITTING=(
    --micro-batch-size 4 --global-batch-size $((CARDS * 4 * 8))
    --train-iters 50000 --lr-decay-iters 40000 --lr-warmup-fraction .01
    --lr 6.0e-4 --min-lr 6.0e-5 --lr-decay-style cosine
    --fp16
)
if [[ $CARDS -gt 1 ]]; then
    FITTING+=(--use-distributed-optimizer --overlap-grad-reduce)
fi

torchrun "${START[@]}" pretrain_gpt.py "${SHAPE[@]}" "${FITTING[@]}" \
    --data-path 0.7 $CORPUS/news_text_document 0.3 $CORPUS/books_text_document \
    --vocab-file $CORPUS/gpt2-vocab.json --merge-file $CORPUS/gpt2-merges.txt \
    --split 949,50,1 \
    --save "$OUT" --load "$OUT" --save-interval 5000 \
    --eval-iters 10 --log-interval 100 --tensorboard-dir "$OUT/board"
