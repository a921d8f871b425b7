# Read by `make package`, which fills dist/root with `make install`.
name: abadge-sandbox
version: ${VERSION}
version_schema: none
arch: ${GOARCH}
section: admin
maintainer: The abadge-sandbox project
description: |-
  Lets an untrusted AI agent use secrets without reading them
  Runs each command that needs a secret in a fresh Linux sandbox, under a
  policy and with an audit log. Agents reach it through MCP.
contents:
  - src: dist/root/usr
    dst: /usr
    type: tree
scripts:
  postinstall: packaging/postinstall
  preremove: packaging/preremove
overrides:
  deb:
    depends: [libc6 (>= 2.34), libseccomp2 (>= 2.5), ca-certificates, passwd]
  rpm:
    depends: [glibc >= 2.34, libseccomp >= 2.5, ca-certificates, /usr/sbin/useradd]
