"""An embedding model for `mix cluster` that needs no download."""

TOPICS = {
    "sea": ["whale", "ship", "wave", "sail"],
    "code": ["import", "class", "return", "self"],
    "spam": ["buy", "cheap", "click", "offer"],
}


def write_encoder(folder):
    """A random encoder, which still tells texts apart that share no word."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    words = ["[PAD]", "[UNK]", *(word for own in TOPICS.values() for word in own)]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]").save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(words), **shape)).save_pretrained(folder)
    return folder
