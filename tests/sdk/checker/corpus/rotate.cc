// z * w * exp(i * angle), and its squared magnitude: complex and real on both sides.
#include <oarlock/op.h>

#include <complex>

template <class T>
void rotate(ol::In<T> z, ol::In<T> w, ol::In<double> angle, ol::Out<T> y, ol::Out<double> power) {
  for (int64_t i = 0; i < y.size(); ++i) {
    y[i] = z[i] * w[i] * T(std::polar(1.0, angle[i]));
    power[i] = std::norm(std::complex<double>(z[i]));
  }
}

template <class T>
void rotate_grad(ol::In<T> z, ol::In<T> w, ol::In<double> angle, ol::In<T> g, ol::In<double> gp,
                 ol::Out<T> dz, ol::Out<double> da) {
  for (int64_t i = 0; i < g.size(); ++i) {
    const T factor = w[i] * T(std::polar(1.0, angle[i]));
    dz[i] = g[i] * std::conj(factor) + T(2 * gp[i]) * z[i];
    da[i] = std::imag(g[i] * std::conj(z[i] * factor));
  }
}

using Single = std::complex<float>;
using Double = std::complex<double>;
OL_OP(rotate, "(z: T[n], w: T[n], angle: f64[n]) -> (y: T[n], power: f64[n])", rotate<Single>,
      rotate<Double>);
OL_GRAD(rotate, "(z, w, angle, grad_y, grad_power) -> (grad_z, grad_angle)", rotate_grad<Single>,
        rotate_grad<Double>);
