# build.sh fills in the variables, and runs nfpm in the folder where it staged these files.
name: sandmesh
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: net
maintainer: The sandmesh authors
description: Self-hosted, multi-region ingress mesh for sandboxes
homepage: https://github.com/sandmesh/sandmesh
license: Apache-2.0
depends: [systemd]
suggests: [bird2, sqlite3]
contents:
  - {src: bin/*, dst: /usr/bin/}
  - {src: deploy/systemd, dst: /lib/systemd/system, type: tree}
  - {src: deploy/deb/sysusers.conf, dst: /usr/lib/sysusers.d/sandmesh.conf}
  - {src: deploy/deb/modules.conf, dst: /usr/lib/modules-load.d/sandmesh.conf}
  - {src: completion/bash, dst: /usr/share/bash-completion/completions/sandmesh}
  - {src: completion/zsh, dst: /usr/share/zsh/vendor-completions/_sandmesh}
  - {src: completion/fish, dst: /usr/share/fish/vendor_completions.d/sandmesh.fish}
  - {src: deploy/bird, dst: /usr/share/sandmesh/bird, type: tree}
  - {src: deploy/prometheus/alerts.yml, dst: /usr/share/sandmesh/alerts.yml}
  - {src: LICENSE, dst: /usr/share/doc/sandmesh/copyright}
scripts:
  postinstall: deploy/deb/postinst
  preremove: deploy/deb/prerm
  postremove: deploy/deb/postrm
