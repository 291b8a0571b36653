#!/bin/bash
# LoRA on Qwen3-0.6B in MindSpeed-LLM's style: quoted blocks, one with a backslash missing.
source /usr/local/Ascend/ascend-toolkit/set_env.sh
export HCCL_CONNECT_TIMEOUT=1800
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True

NPUS=8
BASE="/models/Qwen3-0.6B"
TP=2
LENGTH=4096

LAUNCH="
    --nproc_per_node $NPUS \
    --nnodes 1 --node_rank 0 \
    --master_addr localhost --master_port 6011
"
NETWORK="
    --use-mcore-models \
    --spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec \
    --num-layers 28 --hidden-size 1024 --ffn-hidden-size 3072 \
    --num-attention-heads 16 --group-query-attention --num-query-groups 8
    --kv-channels 128 --qk-layernorm \
    --normalization RMSNorm --norm-epsilon 1e-6 --swiglu --disable-bias-linear \
    --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 40960 \
    --padded-vocab-size 151936 --make-vocab-size-divisible-by 1 \
    --hidden-dropout 0 --attention-dropout 0 \
"
SPEED="--use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb
    --no-masked-softmax-fusion --no-gradient-accumulation-fusion --reuse-fp32-param
    --tensor-model-parallel-size ${TP} --sequence-parallel --use-distributed-optimizer --bf16"
TUNING="
    --finetune --stage sft --is-instruction-dataset \
    --data-path /datasets/alpaca.json --handler-name AlpacaStyleInstructionHandler --split 100,0,0 \
    --prompt-type qwen3 --enable-thinking true --pack --neat-pack --seq-length $LENGTH \
    --tokenizer-type PretrainedFromHF --tokenizer-name-or-path $BASE --tokenizer-not-use-fast \
    --lora-r 8 --lora-alpha 16 --lora-fusion --lora-target-modules linear_qkv linear_proj \
    --optimizer-selection fused_ema_adamw --ema-decay 0.999 \
    --lr 1.25e-5 --min-lr 1.25e-7 --lr-decay-style cosine --lr-warmup-fraction 0.01 \
    --weight-decay 1e-1 --adam-beta2 0.95 --initial-loss-scale 4096 \
    --train-iters 2000 --micro-batch-size 1 --global-batch-size 16 --seed 42
"

python -m torch.distributed.launch $LAUNCH posttrain_gpt.py \
    $NETWORK $SPEED $TUNING \
    --enable-hf2mg-convert --model-type-hf qwen3 --load ${BASE} --no-load-optim --no-load-rng \
    --save ./out/qwen3-lora --save-interval 1000 --eval-iters 0 --log-interval 1 \
    --distributed-backend nccl \
    2>&1 | tee logs/qwen3_$(date +%m%d).log
