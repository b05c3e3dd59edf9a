"""The CPU's cases of the sparse kernels: every type, and sizes that are no power of two."""

from tests.baton.kernels.cuda.test_sparse import (  # noqa: F401
    test_a_graph_chooses_and_attends_in_contexts_longer_than_it_was_captured_on,
    test_a_page_past_32_bits,
    test_any_scores_give_a_full_choice_of_the_tokens_own_keys,
    test_attention_of_many_heads_to_a_list_that_tokens_share,
    test_attention_to_one_selection,
    test_attention_to_two_selections_is_split_between_programs,
    test_choices_and_ties,
    test_choices_in_several_tiles_and_blocks,
    test_choices_of_pooled_keys,
    test_pool_keys,
    test_rotate,
    test_streams,
    test_write_keys,
)
