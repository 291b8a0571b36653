#!/bin/bash
#SBATCH --job-name=moe
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8

# Mixtral 8x7B as a batch job: a function, a case, a here-document and a command in a string.
shape_for() {
    local size=$1
    case $size in
        8x7b)  LAYERS=32; WIDTH=4096; INNER=14336; HEADS=32 ;;
        8x22b) LAYERS=56; WIDTH=6144; INNER=16384; HEADS=48 ;;
        *) echo "no such size" >&2; exit 1 ;;
    esac
}
shape_for "${SIZE:-8x7b}"

read -r -d '' EXPERTS <<END || true
--num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 1e-2 --moe-z-loss-coeff 1e-3
--moe-router-load-balancing-type aux_loss --moe-grouped-gemm --moe-token-dispatcher-type alltoall
END

options="--num-layers $LAYERS --hidden-size $WIDTH --ffn-hidden-size $INNER"
options+=" --num-attention-heads $HEADS --group-query-attention --num-query-groups 8"
for switch in swiglu disable-bias-linear untie-embeddings-and-output-weights bf16; do
    options="$options --$switch"
done
options="$options --normalization RMSNorm --use-rotary-position-embeddings --rotary-base 1000000 \
    --hidden-dropout 0.0 --attention-dropout 0.0 --seq-length 4096 --max-position-embeddings 32768 \
    --tokenizer-type Llama2Tokenizer --tokenizer-model /models/mixtral/tokenizer.model \
    --data-path /corpora/mix_text_document \
    --pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 4 \
    --expert-model-parallel-size 8 --micro-batch-size 1 --global-batch-size 256 \
    --train-samples 2560000 --lr-warmup-samples 25600 --lr 1e-4"

command="python -u pretrain_gpt.py ${options} ${EXPERTS//$'\n'/ }"
srun -l --output=logs/%j.log sh -c "${command}"
