# Read by dist.sh, which sets the variables and stages build/dist/root.
name: nomad-bridge-cni
version: ${VERSION}
arch: ${GOARCH}
section: net
maintainer: The nomad-bridge-cni authors
description: |-
  CNI meta-plugin that runs a list of plugins as one transaction
  It wraps the standard bridge, macvlan, ipvlan and portmap plugins, so that
  the address a runtime advertises answers and nothing is left behind.
recommends: [iptables, kmod]
# Most hosts have the stock plugins from their release archive instead.
suggests: [containernetworking-plugins]
contents:
  - src: build/dist/root/opt/cni/bin/*
    dst: /opt/cni/bin/
  - src: build/dist/root/usr
    dst: /usr
    type: tree
  - src: packaging/default
    dst: /etc/default/nomad-bridge-cni
    type: config|noreplace
    file_info: {mode: 0644}
scripts:
  postinstall: packaging/postinstall.sh
  preremove: packaging/preremove.sh
rpm:
  buildhost: localhost
