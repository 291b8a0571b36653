"""What several flags mean together. Each rule reads and changes the draft."""

from launcher.migrate.rules import (
    attention,
    batch,
    data,
    experts,
    layout,
    model,
    positions,
    training,
    weights,
)

# In order: a rule may read what an earlier one set.
MODEL_RULES = (
    model.fill_shape,
    model.fill_mlp,
    model.check_spec,
    model.fill_multi_token_prediction,
    attention.fill_latent_attention,
    attention.fill_indexer,
    attention.fill_scores,
    attention.fill_windows,
    attention.fill_delta_net,
    positions.fill_positions,
    experts.fill_experts,
)
RULES = (
    weights.fill_weights,
    weights.fill_reference,
    *MODEL_RULES,
    data.fill_finetune,
    data.fill_preference,
    data.fill_sources,
    data.fill_columns,
    data.fill_document_ends,
    data.fill_end_mask,
    data.fill_tokenizer,
    data.check_prompt_type,
    layout.fill_splits,
    layout.fill_nodes,
    layout.fill_stages,
    layout.drop_noop_layers,
    batch.fill_batch,
    training.fill_optimizer,
    training.fill_muon,
    training.fill_schedule,
    training.fill_embedding_rate,
    training.fill_precision_and_memory,
    training.fill_logging,
    training.fill_profile,
)
