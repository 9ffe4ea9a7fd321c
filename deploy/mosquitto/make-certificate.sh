#!/bin/sh
# For a plant with no certificate authority of its own. It writes NAME.crt and NAME.key into the
# current folder, signed by ca.crt and ca.key there, which it makes on first use.
set -eu
usage="usage: $0 broker DNS:HOST[,IP:ADDRESS...] | $0 USER"
name=${1:?$usage}

if [ "$name" = broker ]; then
    names=${2:?$usage}
    set -- -addext extendedKeyUsage=serverAuth -addext "subjectAltName=$names"
else
    set -- -addext extendedKeyUsage=clientAuth
fi
if [ "$name" = ca ] || [ -e "$name.crt" ]; then
    echo "$name.crt is taken; move it away first" >&2
    exit 2
fi

certify() {
    file=$1
    shift
    openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
        -keyout "$file.key" -out "$file.crt" -addext subjectKeyIdentifier=hash "$@"
}

if [ ! -e ca.crt ]; then
    certify ca -days 7300 -subj "/CN=calibd authority" \
        -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign,cRLSign
fi
certify "$name" -days 1825 -subj "/CN=$name" -CA ca.crt -CAkey ca.key \
    -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature \
    -addext authorityKeyIdentifier=keyid "$@"
