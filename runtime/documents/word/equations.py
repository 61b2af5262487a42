"""Write Word's equations on one line, as people type them: x^(2), (a)/(b), sqrt(x)."""

from xml.etree.ElementTree import Element

from fireside.runtime.documents.office_package import value


def equation_text(element: Element) -> str:
    def part(name: str, before: str = "(", after: str = ")") -> str:
        text = "".join(map(equation_text, element.findall(name)))
        return f"{before}{text}{after}" if text else ""

    def parts(name: str, separator: str) -> str:
        return separator.join(map(equation_text, element.findall(name)))

    def sign(name: str, default: str) -> str:
        chosen = value(element, f"{element.tag}Pr/{name}")
        return default if chosen is None else chosen

    def scripts() -> str:
        return part("sub", "_(") + part("sup", "^(")

    match element.tag:
        case "t":
            return element.text or ""
        case "del" | "moveFrom":
            return ""
        case "f":
            return part("num") + (" over " if sign("type", "") == "noBar" else "/") + part("den")
        case "sSub" | "sSup" | "sSubSup":
            return parts("e", "") + scripts()
        case "sPre":
            return scripts() + parts("e", "")
        case "rad":
            return (part("deg", "root[", "]") or "sqrt") + part("e")
        case "nary":
            return sign("chr", "∫") + scripts() + part("e", " ", "")
        case "d":
            return sign("begChr", "(") + parts("e", sign("sepChr", "|")) + sign("endChr", ")")
        case "func":
            return parts("fName", "") + part("e")
        case "limLow" | "limUpp":
            return parts("e", "") + part("lim", "_(" if element.tag == "limLow" else "^(")
        case "acc":
            return parts("e", "") + sign("chr", "\u0302")
        case "bar":
            return part("e", "bar(")
        case "m":
            return f"[{parts('mr', '; ')}]"
        case "mr":
            return parts("e", ", ")
        case "eqArr":
            return parts("e", "; ")
    return "".join(map(equation_text, element))
