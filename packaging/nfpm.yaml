# Read by packaging/package, which fills dist/stage first.
name: abadge-sandbox
version: ${VERSION}
arch: ${GOARCH}
section: admin
maintainer: The abadge-sandbox project
description: |-
  Lets an untrusted AI agent use secrets without reading them
  Runs each command that needs a secret in a fresh Linux sandbox, under a
  policy and with an audit log. Agents reach it through MCP.
contents:
  - src: dist/stage
    dst: /usr
    type: tree
  # Debian's zsh does not look in /usr/share/zsh/site-functions.
  - src: ../site-functions/_abadge-sandbox
    dst: /usr/share/zsh/vendor-completions/_abadge-sandbox
    type: symlink
    packager: deb
scripts:
  postinstall: packaging/postinstall
  preremove: packaging/preremove
overrides:
  deb:
    depends: [libc6 (>= 2.34), libseccomp2 (>= 2.5), ca-certificates, passwd]
  rpm:
    depends: [glibc >= 2.34, libseccomp >= 2.5, ca-certificates, /usr/sbin/useradd]
