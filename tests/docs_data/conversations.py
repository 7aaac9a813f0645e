from tests.chat_helpers import write_llava, write_tokenizer


def prepare(folder):
    write_llava(folder, 200)
    write_tokenizer(folder / "my-model")
