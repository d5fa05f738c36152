package tables

import (
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// builder puts one of a realm's tables together.
type builder struct {
	nft.Builder
	*layout
	realm spec.Realm
}

// build parses the realm's policy, and returns the sets and chains that the steps add.
func build(realm spec.Realm, steps ...func(*builder)) (nft.Layout, error) {
	l, err := layoutOf(realm.File, realm.Text)
	if err != nil {
		return nft.Layout{}, err
	}
	b := &builder{layout: l, realm: realm}
	for _, step := range steps {
		step(b)
	}
	return b.Layout, nil
}

// drop drops a packet, unless the file is in audit mode.
func (b *builder) drop() nft.Exprs {
	if b.Audit {
		return nft.Accept()
	}
	return nft.Drop()
}
