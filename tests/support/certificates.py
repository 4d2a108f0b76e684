"""A site's own authority and server certificate, which OpenSSL makes."""

from tests.support.processes import require, run

COMMANDS = """
key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
openssl req -x509 $key -days $ca_days -subj '/CN=Site CA' -addext keyUsage=critical,keyCertSign \
    -keyout ca.key -out ca.pem
openssl req -new $key -subj "/CN=$name" -keyout server.key -out server.csr
printf '%s\\n' "subjectAltName=DNS:$name" extendedKeyUsage=serverAuth \
    authorityKeyIdentifier=keyid >server.ext
openssl x509 -req -in server.csr -CA ca.pem -CAkey ca.key -CAcreateserial -days $days \
    -extfile server.ext -out server.pem
"""


def make_certificates(folder, name="localhost", days=730, ca_days=3650):
    """Create ca.pem, server.pem and server.key in the folder."""
    require("openssl")
    folder.mkdir(exist_ok=True)
    variables = {"name": name, "days": days, "ca_days": ca_days}
    done = run("sh", "-ec", COMMANDS, env=variables, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder


def tls_settings(folder):
    return {"tls_cert": folder / "server.pem", "tls_key": folder / "server.key"}


def start_tls_server(processes, folder, *flags, env=None):
    """Start a server with TLS, and return its URL with the host name in its certificate."""
    files = {f"PREFLIGHT_{key.upper()}": path for key, path in tls_settings(folder).items()}
    _, address = processes.start_server(*flags, env=files | (env or {}))
    return address.replace("https://127.0.0.1", "https://localhost")
