package tables

import (
	nft "github.com/google/nftables"

	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
)

// builder puts one of a domain's tables together.
type builder struct {
	*nftexpr.Builder
	*layout
	domain model.Domain
}

func newBuilder(t *nft.Table, l *layout, domain model.Domain) *builder {
	return &builder{nftexpr.NewBuilder(t), l, domain}
}

// drop is the only way to drop a packet, so that audit mode drops none.
func (b *builder) drop() exprs {
	if b.Audit {
		return nftexpr.Accept()
	}
	return nftexpr.Drop()
}
