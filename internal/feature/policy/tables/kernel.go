package tables

import (
	"context"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
)

// Exists reports whether the kernel has tables for a policy file.
func Exists(ctx context.Context, conn *nft.Conn, file string) (bool, error) {
	return conn.Exists(ctx, nft.Inet(TableName(file)))
}

// Veths returns the veths of the containers that the kernel's tables for a policy file hold.
func Veths(ctx context.Context, conn *nft.Conn, file string) (veths []string, err error) {
	elements, err := conn.ReadSet(ctx, nft.Inet(TableName(file)), setVeths)
	for _, e := range elements {
		veths = append(veths, unix.ByteSliceToString([]byte(e.Key)))
	}
	return veths, err
}
