"""A chat as a Markdown document."""

from binascii import b2a_base64
from io import BytesIO

from fireside.cli.chats import Chat
from fireside.templates.messages import Image

TITLES = {"user": "You", "assistant": "Assistant"}


def transcript(chat: Chat, *, thoughts: bool = True, images: bool = True) -> str:
    blocks = [f"# Chat {chat.id} with {chat.model}"]
    if chat.system:
        blocks += ["## System", chat.system]
    for message in chat.messages:
        blocks.append(f"## {TITLES[message.role]}")
        if thoughts and (thought := message.thinking.strip()):
            blocks.append(f"<details><summary>Thought</summary>\n\n{thought}\n\n</details>")
        for part in message.content:
            if isinstance(part, str):
                # A reply that was stopped inside a code block would swallow the rest.
                fences = sum(line.lstrip().startswith("```") for line in part.splitlines())
                blocks.append(part.rstrip() + "\n```" * (fences % 2))
            else:
                blocks.append(f"![image]({_data_url(part)})" if images else "[image]")
    return "\n\n".join(blocks) + "\n"


def _data_url(image: Image) -> str:
    import PIL.Image

    kind = PIL.Image.open(BytesIO(image.data)).get_format_mimetype()
    return f"data:{kind};base64,{b2a_base64(image.data, newline=False).decode()}"
