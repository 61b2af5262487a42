"""Explains a TLS certificate that is not trusted, as behind a company's proxy.

httpx2 trusts the operating system's certificates, or else those in SSL_CERT_FILE or SSL_CERT_DIR.
"""

import os
import ssl

import httpx2

from fireside.runtime.core.errors import FiresideError


def certificate_error(error: httpx2.HTTPError) -> FiresideError | None:
    """Return the error to show, if a request failed for its server's certificate."""
    cause: BaseException | None = error
    while not isinstance(cause, ssl.SSLCertVerificationError):
        if cause is None:
            return None
        cause = cause.__cause__ or cause.__context__
    if variable := next(filter(os.environ.get, ["SSL_CERT_FILE", "SSL_CERT_DIR"]), None):
        remedy = f"unset {variable}, which replaces the system's certificates"
    else:
        remedy = "add it to the system's certificates"
    return FiresideError(
        f"the certificate of {error.request.url.host} is not trusted ({cause.verify_message})",
        f"set SSL_CERT_FILE to a PEM file with your network's CA, or {remedy}",
    )
