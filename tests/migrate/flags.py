"""A small script, to which a test adds its flags."""

SHAPE = (
    "--num-layers 8 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --lr 1e-3 "
    "--train-iters 100 --micro-batch-size 2 --global-batch-size 16 --data-path /data/web"
)
SFT = "--stage sft --is-instruction-dataset"
ROPE = "--position-embedding-type rope"


def script(flags, before=""):
    return f"{before}\ntorchrun --nproc_per_node 8 pretrain_gpt.py {SHAPE} {flags}\n"
