// Package resolvconf reads files in the format of /etc/resolv.conf.
package resolvconf
