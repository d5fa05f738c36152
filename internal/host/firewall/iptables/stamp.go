package iptables

import (
	"context"
	"fmt"
	"hash/fnv"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

// legacyTables are the files that list the legacy variant's tables.
var legacyTables = map[model.Family]string{
	model.IPv4: "/proc/thread-self/net/ip_tables_names",
	model.IPv6: "/proc/thread-self/net/ip6_tables_names",
}

// Stamper reads the stamps of one call. It looks for the commands only once, which
// takes a process if they are wrappers.
type Stamper struct {
	// Legacy says that a stamp has found a command to be of the legacy variant.
	Legacy   bool
	variants []byte
}

// Stamp returns a value that changes when a command switches between the variants,
// and when rules are added to or removed from the legacy variant's tables. The
// nftables generation covers the nft variant's.
func (s *Stamper) Stamp(ctx context.Context) (uint64, error) {
	if s.variants == nil {
		if err := s.findVariants(ctx); err != nil {
			return 0, err
		}
	}
	hash := fnv.New64a()
	hash.Write(s.variants)
	for _, family := range []struct {
		names         string
		domain, level int
	}{
		{legacyTables[model.IPv4], unix.AF_INET, unix.IPPROTO_IP},
		{legacyTables[model.IPv6], unix.AF_INET6, unix.IPPROTO_IPV6},
	} {
		// Asking about a table that is not listed would create it.
		names, err := files.ReadRaw(family.names)
		if err != nil && !os.IsNotExist(err) {
			return 0, err
		}
		for name := range strings.FieldsSeq(string(names)) {
			info, err := tableInfo(family.domain, family.level, name)
			if err != nil {
				return 0, fmt.Errorf("iptables table %s: %w", name, err)
			}
			hash.Write(info)
		}
	}
	return hash.Sum64(), nil
}

func (s *Stamper) findVariants(ctx context.Context) error {
	var variants []byte
	for _, family := range model.Families {
		c, err := find(ctx, family)
		if err != nil && !absent(family, err) {
			return err
		}
		variants = append(variants, c.name+string(c.variant)...)
		s.Legacy = s.Legacy || c.variant == Legacy
	}
	s.variants = variants
	return nil
}

// tableInfo returns the kernel's struct ipt_getinfo: the table's name, the
// offsets of its built-in chains, its number of rules and its size.
func tableInfo(domain, level int, table string) ([]byte, error) {
	const soGetInfo, nameLen, infoLen = 64, 32, 84
	fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	info := make([]byte, infoLen)
	size := uint32(infoLen)
	copy(info[:nameLen-1], table)
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), soGetInfo,
		uintptr(unsafe.Pointer(&info[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return nil, errno
	}
	return info, nil
}
