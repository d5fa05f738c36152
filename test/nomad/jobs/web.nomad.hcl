variable "mode" { default = "cni/apps" }
variable "count" { default = 1 }

job "web" {
  group "web" {
    count = var.count

    network {
      mode = var.mode
      port "http" { to = 8080 }
    }

    service {
      name         = "web"
      provider     = "nomad"
      port         = "http"
      address_mode = "alloc"

      check {
        type         = "http"
        path         = "/"
        address_mode = "alloc"
        interval     = "5s"
        timeout      = "4s"
      }
    }

    task "httpd" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "env | grep ^NOMAD_ >local/index.html; exec busybox httpd -f -p 8080 -h local"]
      }
      logs { disabled = true }
      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
