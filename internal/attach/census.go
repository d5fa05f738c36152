package attach

import (
	"context"
	"maps"
	"net/netip"

	"nomad-bridge-cni/internal/liveness"
	"nomad-bridge-cni/internal/sandbox"
)

type addressCensus struct {
	*liveness.Scan
	Holders map[netip.Addr][]liveness.User
}

func takeCensus() (*addressCensus, error) {
	scan := liveness.ScanNamespaces(context.Background(), liveness.Everything)
	holders := maps.Collect(scan.All())
	if err := scan.Err(); err != nil {
		return nil, err
	}
	return &addressCensus{scan, holders}, nil
}

func isContainer(u liveness.User) bool { return u.Container }

func openIdentified(path string) (*sandbox.Netns, error) {
	netns, err := sandbox.Open(path)
	if err != nil {
		return nil, err
	}
	if err := netns.Identify(); err != nil {
		netns.Close()
		return nil, err
	}
	return netns, nil
}
