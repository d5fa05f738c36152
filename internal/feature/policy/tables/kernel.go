package tables

import (
	"context"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
)

// MayExist reports whether the kernel has tables for some policy, or cannot say.
func MayExist(ctx context.Context, conn *nft.Conn) bool {
	present, err := conn.Tables(ctx, TablePrefix)
	return len(present) > 0 || (err != nil && !nft.Absent(err))
}

// Veths returns the veths of the containers that the kernel's tables for a policy file hold.
func Veths(ctx context.Context, conn *nft.Conn, file string) (veths []string, err error) {
	elements, err := conn.ReadSet(ctx, nft.Inet(TableName(file)), setVeths)
	for _, e := range elements {
		veths = append(veths, unix.ByteSliceToString([]byte(e.Key)))
	}
	return veths, err
}
