package services

import (
	"strings"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

// ListServices implements reconcile.ServiceLister.
func (Feature) ListServices(store ledger.Store, domain string) (list []model.Service, err error) {
	all, err := FilesIn(store).All()
	for _, s := range all {
		one := model.Service{Name: strings.ToLower(s.String()) + "." + domain, Addrs: s.Addrs}
		for _, i := range s.Counted() {
			if i.Obstacle() == "" {
				one.Instances = append(one.Instances, i.At)
			}
		}
		list = append(list, one)
	}
	return list, err
}
